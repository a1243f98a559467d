"""`review FIX`: judging the replies that a patch changed, until `ship` is settled. No torch, and no model."""

import json
import os
from dataclasses import dataclass, replace
from typing import Any, Literal

from rasteer.commands.repair.result import Repair
from rasteer.commands.review.reviewer import Reviewer, load_reviewer
from rasteer.commands.shared.folder import CHANGES, JUDGEMENTS, load_result, rewrite
from rasteer.errors import InputError
from rasteer.measure.traffic.records import Judgement, prompt_of
from rasteer.selection.standing import Judged
from rasteer.storage.files import append_line, write_files
from rasteer.tasks import Message, Prompt
from rasteer.tasks.calls import calls_of, same_turn
from rasteer.tasks.copies import uniform

Side = Literal["before", "after"]


@dataclass(frozen=True)
class ChangeQuestion:
    """A prompt with its old and its new reply, in an order that does not tell which is which.

    A reply that is `cut` had not ended at the limit on tokens.
    """

    id: str
    prompt: Prompt
    where: str
    replies: tuple[Message, Message]
    cut: tuple[bool, bool]


class Judging:
    """The judging of a repair's folder. It goes on from the judgements that the folder holds.

    `by` names the judge in the result. `result` is the repair as they stand, and `finish` writes it.
    """

    def __init__(self, folder: str | os.PathLike, by: str = "a person") -> None:
        result = load_result(folder, Repair)
        if not result.repaired:
            raise InputError(f"{folder} holds no patch, so there is nothing to judge. {result.message}")
        if result.changes is None:
            raise InputError(
                f"{folder} has no {CHANGES}, so there are no replies to judge. "
                "Repair again, with a log of the model's usual prompts as --traffic."
            )
        assert result.folder
        self._by, self._folder, self._changes = by, result.folder, result.changes
        self.result = result.judged()

    def next(self) -> ChangeQuestion | None:
        """None once no further answer is needed, or none could change `ship`."""
        measured = self.result.measurements
        judged = Judged(self._changes, self.result.judgements, measured.max_changed)
        change = None if self.result.ship == "no" else judged.next_change(not measured.shows_gain)
        if change is None:
            return None
        first, second = _order(change["id"])
        replies, cut = (change[first], change[second]), (first in change["cut"], second in change["cut"])
        return ChangeQuestion(change["id"], prompt_of(change), change["where"], replies, cut)

    def record(
        self,
        question: ChangeQuestion,
        right: tuple[bool | None, bool | None] | None,
        correction: Message | None = None,
    ) -> None:
        """Whether each of the question's replies is right, or None to skip. It is saved at once."""
        sides = dict(zip(_order(question.id), right or (None, None), strict=True))
        judgement = Judgement(
            id=question.id, before=sides["before"], after=sides["after"], correction=correction, by=self._by
        )
        append_line(self._folder / JUDGEMENTS, json.dumps(judgement))
        self.result = replace(self.result, judgements=[*self.result.judgements, judgement]).judged()

    def undo(self) -> None:
        """Take back the last answer, if there is one."""
        kept = self.result.judgements[:-1]
        lines = "".join(json.dumps(judgement) + "\n" for judgement in kept)
        write_files(self._folder, {JUDGEMENTS: lines}, private=[JUDGEMENTS])
        self.result = replace(self.result, judgements=kept).judged()

    def finish(self) -> Repair:
        """Write the verdict into results.json, patch.json and the report, and the judged rows beside them."""
        rewrite(self.result, self._folder, self.result.verdict_files())
        return self.result


def judge(folder: str | os.PathLike, reviewer: Any, questions: int | None = None) -> Repair:
    """Put at most that many questions to a reviewer function. If it fails, its earlier answers are kept."""
    reviewer = load_reviewer(reviewer)
    judging, asked = Judging(folder, reviewer.name), 0
    try:
        while (questions is None or asked < questions) and (question := judging.next()):
            judging.record(question, *_answers(reviewer, question))
            asked += 1
    finally:
        judging.finish()
    return judging.result


def _order(change_id: str) -> tuple[Side, Side]:
    return ("before", "after") if uniform("sides", change_id) < 0.5 else ("after", "before")


def _answers(
    reviewer: Reviewer, question: ChangeQuestion
) -> tuple[tuple[bool | None, bool | None], Message | None]:
    """A correction that is the reply itself confirms it, as when a larger model always writes its own."""
    answers = [reviewer(question.prompt, reply) for reply in question.replies]
    first, second = (
        same_turn(answer, reply, question.prompt.tools) if isinstance(answer, dict) else answer
        for answer, reply in zip(answers, question.replies, strict=True)
    )
    before = _order(question.id).index("before")
    old, correction = question.replies[before], answers[before]
    is_unclear = (first, second) == (False, False) and not calls_of(old)
    # A reviewer that does not confirm even its own prose may only be rewording a right reply.
    if is_unclear and isinstance(correction, dict) and not calls_of(correction):
        is_confirmed = reviewer(question.prompt, correction) is True
        return ((False, False), correction) if is_confirmed else ((None, None), None)
    return (first, second), next((answer for answer in answers if isinstance(answer, dict)), None)
