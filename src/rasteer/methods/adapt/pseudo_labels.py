"""Carrying a few answers over to the log: which of its replies are wrong too, and what they should be."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rasteer.config.traffic import PREDICTION
from rasteer.errors import log
from rasteer.measure.alternatives import without_call
from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage, reply_passage
from rasteer.measure.replies import greedy_replies
from rasteer.measure.traffic.features import features_of, signs_of_error
from rasteer.measure.traffic.prediction import Predictor
from rasteer.measure.traffic.replies import Answered
from rasteer.methods.context import Context
from rasteer.model.chat.encoding import Tokens
from rasteer.tasks import Message
from rasteer.tasks.calls import calls_of

# In place of an answer's tokens: the model's own reply, once it may not call a tool.
_OWN_WORDS: Tokens = ()


class Corrected(NamedTuple):
    row: Answered
    passage: Passage


@dataclass(frozen=True)
class PseudoLabels:
    """Guard rows of the task's job. A doubtful one is in neither list.

    `right` has those most like the failures first. `isolated` are the task's failures that no other is like.
    """

    right: list[Answered]
    corrected: list[Corrected]
    isolated: list[Example]


def pseudo_labels(context: Context, labelled: Sequence[Example]) -> PseudoLabels:
    traffic, runner = context.traffic, context.runner
    rows = [row for row in traffic.guard if row.logged.in_task and len(row.passage)] if traffic else []
    wrong = set(map(id, context.wrong(labelled)))
    if not (traffic and wrong and len(rows) >= PREDICTION.fewest_rows):
        return PseudoLabels(rows, [], [])
    written = greedy_replies(
        runner, context.earlier, [example.context for example in labelled], traffic.length
    )
    prompts = [example.row.prompt for example in labelled] + [row.logged.prompt for row in rows]
    passages = [
        reply_passage(runner.encoder, example.context, reply.tokens, reply.ended)
        for example, reply in zip(labelled, written, strict=True)
    ] + [row.passage for row in rows]
    texts = [reply.text for reply in written] + [row.reply.text for row in rows]
    replies = [
        (prompt, runner.encoder.parse_reply(prompt, text))
        for prompt, text in zip(prompts, texts, strict=True)
    ]
    features = features_of(runner, context.earlier, list(zip(prompts, passages, strict=True)))
    predictor = Predictor(replies, features, [bool(signs_of_error(*pair)) for pair in replies])
    answers = {number: id(example) in wrong for number, example in enumerate(labelled)}
    scores, first = predictor.scores(answers), len(labelled)
    right = [rows[at] for at in np.argsort(-scores[first:], kind="stable") if scores[first + at] <= 0]
    fixes = _fixes(labelled, [turn for _, turn in replies], answers)
    sure = [at for at in range(first, len(scores)) if scores[at] > PREDICTION.taught_above]
    chosen = zip(sure, predictor.classify(fixes, sure), strict=True) if len(wrong) < len(labelled) else ()
    corrected = _corrected(
        context, [(rows[at - first], replies[at][1], fix) for at, fix in chosen if fix is not None]
    )
    _report(len(rows) - len(right), len(corrected), len(labelled) - len(wrong))
    return PseudoLabels(right, corrected, [labelled[number] for number in _isolated(predictor, answers)])


def _isolated(predictor: Predictor, answers: dict[int, bool]) -> list[int]:
    failures = [number for number, wrong in answers.items() if wrong]
    likeness = predictor.likeness(failures, list(answers))[failures]
    usual = np.quantile(likeness, 0.75)
    if usual < PREDICTION.alike_above:  # They are too few, or too varied, for any to stand apart.
        return []
    return [number for number, own in zip(failures, likeness, strict=True) if own < usual / 2]


def _fixes(
    labelled: Sequence[Example], said: Sequence[Message], answers: dict[int, bool]
) -> dict[int, Tokens | None]:
    """What would carry over from each failure: an answer that recurs, or else that no call is due."""
    failures = {number: labelled[number] for number, wrong in answers.items() if wrong}
    counts = Counter(example.answer.tokens for example in failures.values())

    def fix(number: int, example: Example) -> Tokens | None:
        if example.answer.ends_turn and counts[example.answer.tokens] > 1:
            return example.answer.tokens
        return _OWN_WORDS if calls_of(said[number]) and not calls_of(example.row.answer) else None

    return {number: fix(number, example) for number, example in failures.items()}


def _corrected(context: Context, chosen: Sequence[tuple[Answered, Message, Tokens]]) -> list[Corrected]:
    runner = context.runner
    corrected = [
        Corrected(row, Passage(row.context + fix, len(row.context))) for row, _, fix in chosen if fix
    ]
    calling = [row for row, said, fix in chosen if fix == _OWN_WORDS and calls_of(said)]
    own = without_call(runner, context.earlier, [row.logged.prompt for row in calling], PREDICTION.own_words)
    corrected += (
        Corrected(row, reply_passage(runner.encoder, row.context, reply.tokens, reply.ended))
        for row, reply in zip(calling, own, strict=True)
        if reply
    )
    return [
        one
        for one in corrected
        if one.passage != one.row.passage and len(one.passage.tokens) <= runner.encoder.limit
    ]


def _report(suspects: int, corrected: int, confirmed: int) -> None:
    if confirmed:
        log.info(
            "The answers predict that %d logged replies are wrong too, and correct %d of them.",
            suspects,
            corrected,
        )
    else:
        log.warning(
            "Every row is a failure, so nothing shows where the bug ends. Logged prompts that look like the "
            "failures are held as they are, but for %d that look most like them. A few answers would help: "
            "`rasteer review MODEL LOG --failures FILE -o DIR` asks about those prompts.",
            suspects,
        )
