"""Worked examples from the train rows, put before each prompt. The model stays as it is."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from rasteer.baselines.tuning import dev_accuracy
from rasteer.config.baselines import BASELINES
from rasteer.errors import InputError
from rasteer.measure.accuracy import Outcome, score_change
from rasteer.measure.examples import Example, encode_rows
from rasteer.methods.base import Method, NotApplicable
from rasteer.methods.context import Candidate, interleaved
from rasteer.patches.change import Change
from rasteer.tasks import Message, Prompt, Row


class FewShot(Method):
    def propose(self, train: Sequence[Example], varied: bool) -> list[Candidate]:
        rows = [example.row for example in interleaved(train, self.context.seed)]
        candidates = [
            Candidate(f"{count} examples", Change(), 0.0, True, scorer=partial(self._score, rows[:count]))
            for count in sorted({min(count, len(rows)) for count in BASELINES.shots})
            if all(self._encoded(rows[:count], example) for example in self.context.dev)
        ]
        if not candidates:
            raise NotApplicable("The model's context or its template has no room for worked examples.")
        return [max(candidates, key=partial(dev_accuracy, self.context))]

    def _score(self, shots: list[Row], examples: Sequence[Example]) -> list[Outcome]:
        """A row that is too long with the examples goes without them."""
        prompted = [self._encoded(shots, example) or example for example in examples]
        return score_change(self.context.runner, prompted, Change(), "Scoring with worked examples")

    def _encoded(self, shots: list[Row], example: Example) -> Example | None:
        row = replace(example.row, prompt=with_examples(example.row.prompt, shots))
        try:
            return encode_rows(self.context.runner.encoder, [row], self.context.match, whole_task=False)[0]
        except InputError:
            return None


def with_examples(prompt: Prompt, shots: Sequence[Row]) -> Prompt:
    """As earlier turns after the system prompt, or as paragraphs before raw text."""
    if not prompt.messages:
        worked = [f"{row.prompt.text}{row.answer}" for row in shots if row.prompt.text]
        return Prompt("\n\n".join([*worked, prompt.text]))
    system, own = _parted(prompt.messages)
    turns = [turn for row in shots if row.prompt.messages for turn in _exchange(row)]
    return replace(prompt, messages=(*system, *turns, *own))


def _parted(turns: Sequence[Message]) -> tuple[Sequence[Message], Sequence[Message]]:
    """The opening instructions, and the conversation."""
    start = next(
        (at for at, turn in enumerate(turns) if turn["role"] not in ("system", "developer")), len(turns)
    )
    return turns[:start], turns[start:]


def _exchange(row: Row) -> list[Message]:
    turns = list(_parted(row.prompt.messages)[1])
    if turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if isinstance(row.answer, str):
        return [*turns, {"role": "assistant", "content": row.prompt.opening + row.answer}]
    return [*turns, row.answer]
