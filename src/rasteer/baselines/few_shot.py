"""`few-shot`: worked examples from the train rows, put before each prompt."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from rasteer.baselines.prompting import Reprompted
from rasteer.baselines.tuning import dev_accuracy
from rasteer.config.baselines import BASELINES
from rasteer.measure.examples import Example
from rasteer.methods.base import Method, NotApplicable
from rasteer.methods.context import Candidate, interleaved
from rasteer.tasks import SYSTEM_ROLES, Message, Prompt, Row


class FewShot(Method):
    def propose(self, train: Sequence[Example], varied: bool) -> list[Candidate]:
        rows = [example.row for example in interleaved(train, self.context.seed)]
        scorers = {
            count: Reprompted(self.context, partial(with_examples, shots=rows[:count]))
            for count in sorted({min(count, len(rows)) for count in BASELINES.shots})
        }
        candidates = [
            scorer.candidate(f"{count} examples")
            for count, scorer in scorers.items()
            if all(map(scorer.encoded, self.context.dev or train))
        ]
        if not candidates:
            raise NotApplicable("The model's context or its template has no room for worked examples.")
        return [max(candidates, key=partial(dev_accuracy, self.context))]


def with_examples(prompt: Prompt, shots: Sequence[Row]) -> Prompt:
    """As earlier turns after the system prompt, or as paragraphs before raw text."""
    if not prompt.messages:
        worked = [f"{row.prompt.text}{row.answer}" for row in shots if row.prompt.text]
        return Prompt("\n\n".join([*worked, prompt.text]))
    system, conversation = _parted(prompt.messages)
    turns = [turn for row in shots if row.prompt.messages for turn in _exchange(row)]
    return replace(prompt, messages=(*system, *turns, *conversation))


def _parted(turns: Sequence[Message]) -> tuple[Sequence[Message], Sequence[Message]]:
    """The opening instructions, and the conversation."""
    start = next((at for at, turn in enumerate(turns) if turn["role"] not in SYSTEM_ROLES), len(turns))
    return turns[:start], turns[start:]


def _exchange(row: Row) -> list[Message]:
    turns = list(_parted(row.prompt.messages)[1])
    if turns and turns[-1]["role"] == "assistant":
        turns.pop()
    if isinstance(row.answer, str):
        return [*turns, {"role": "assistant", "content": row.prompt.opening + row.answer}]
    return [*turns, row.answer]
