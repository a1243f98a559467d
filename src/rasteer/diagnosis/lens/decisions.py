"""Where each row is diagnosed: one position, its right token, and that token's rivals."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rasteer.measure.examples import Example
from rasteer.measure.readout import Reading, strongest_distractor
from rasteer.model.chat.encoding import Tokens, shared_length

_MOST_ANSWER_RIVALS = 20
_LIKELIEST_RIVALS = 10
# Skip a position at which this share of the rows have one token: it hardly tells their answers apart.
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Decision:
    """`slot` indexes the batch's wanted places."""

    slot: int
    token: int
    rivals: tuple[int, ...]


@dataclass(frozen=True)
class Choice:
    """Where a row's answer is one of several, found without the model.

    Rows of one `stratum` have the same answer up to `position`, and the same candidates there.
    """

    position: int
    token: int
    stratum: tuple[int, ...]


class Decider:
    def __init__(self, examples: Sequence[Example], vocabulary: int) -> None:
        self._vocabulary, self._examples = vocabulary, examples
        # Keyed by hash, so that long answers do not cost their length squared.
        self._following: dict[int, Counter[int]] = defaultdict(Counter)
        answers = Counter(example.answer.tokens for example in examples)
        for tokens, rows in answers.items():
            for position, token in enumerate(tokens):
                self._following[hash(tokens[:position])][token] += rows
        self._differs_at = {tokens: self._first_difference(tokens) for tokens in answers}

    def _first_difference(self, tokens: Tokens) -> int | None:
        """Where the task's answers that begin alike first differ, if they ever do."""
        following = (self._following[hash(tokens[:at])] for at in range(len(tokens)))
        shares = [max(counts.values()) / counts.total() for counts in following]
        return next((at for bar in (_NEARLY_ALL, 1) for at, share in enumerate(shares) if share < bar), None)

    @property
    def tokens(self) -> list[int]:
        """Every token that a decision can have as its right one."""
        return sorted({e.answer.tokens[at] for e in self._examples for at in self._positions(e)})

    def _positions(self, example: Example) -> Sequence[int]:
        tokens = example.answer.tokens
        if example.has_distractors:
            return [_parts_at(tokens, option.tokens) for option in example.options[1:]]
        position = self._differs_at[tokens]
        return range(len(tokens)) if position is None else [position]

    def choice(self, example: Example) -> Choice:
        tokens, position = example.answer.tokens, min(self._positions(example))
        candidates = {token for option in example.options for token in option.tokens[position : position + 1]}
        stratum = hash(tokens[:position]), *sorted(candidates if example.has_distractors else ())
        return Choice(position, tokens[position], stratum)

    def decide(self, readings: Sequence[Reading]) -> Decision:
        answer = readings[0]
        tokens = answer.option.tokens
        if len(readings) > 1:
            position = _parts_at(tokens, strongest_distractor(readings).option.tokens)
        else:
            position = (answer.first_wrong or 0) if (at := self._differs_at[tokens]) is None else at
        return Decision(answer.slots[position], tokens[position], self._rivals(readings, position))

    def _rivals(self, readings: Sequence[Reading], position: int) -> tuple[int, ...]:
        before, right = readings[0].option.tokens[:position], readings[0].option.tokens[position]
        others = [reading.option.tokens for reading in readings[1:]]
        alike = (other for other in others if len(other) > position and other[:position] == before)
        rivals = {other[position] for other in alike} - {right}
        if not rivals and len(self._following[hash(before)]) <= _MOST_ANSWER_RIVALS + 1:
            rivals = set(self._following[hash(before)]) - {right}
        if not rivals:
            likeliest = [token for token in readings[0].wrong_tokens(position) if token < self._vocabulary]
            rivals = set(likeliest[:_LIKELIEST_RIVALS]) or {(right + 1) % self._vocabulary}
        return tuple(sorted(rivals))


def _parts_at(answer: Tokens, distractor: Tokens) -> int:
    """An answer that is a prefix of its distractor never parts from it: its last token stands in."""
    return min(shared_length(answer, distractor), len(answer) - 1)


def mistake(readings: Sequence[Reading]) -> Decision | None:
    """For a row that fails on its own tokens: the place, the right token, and the model's wrong choice."""
    answer = readings[0]
    if len(readings) > 1:
        wins = answer.log_probability > strongest_distractor(readings).log_probability
        return None if wins else _parting(answer, strongest_distractor(readings))
    if (position := answer.first_wrong) is not None:
        wrong = answer.wrong_tokens(position)[0]
        return Decision(answer.slots[position], answer.option.tokens[position], (wrong,))
    if answer.stop and not answer.stop.lead > 0:
        return Decision(answer.stop.slot, answer.stop.token, (answer.stop.rival,))
    return None


def _parting(answer: Reading, distractor: Reading) -> Decision | None:
    position = shared_length(answer.option.tokens, distractor.option.tokens)

    def token(reading: Reading) -> int | None:
        if position < len(reading.option.tokens):
            return reading.option.tokens[position]
        return reading.stop.token if reading.stop else None

    right, wrong = token(answer), token(distractor)
    return None if right is None or wrong is None else Decision(answer.slots[position], right, (wrong,))
