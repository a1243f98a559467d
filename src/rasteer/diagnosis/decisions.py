"""Where each row is diagnosed: one position, its right token, and that token's rivals."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from rasteer.measure.examples import Example
from rasteer.measure.readout import Reading, strongest_distractor
from rasteer.model.encoding import Tokens, shared_length

_MOST_ANSWER_RIVALS = 20
_LIKELIEST_RIVALS = 10


@dataclass(frozen=True)
class Decision:
    """`slot` indexes the batch's wanted places."""

    slot: int
    token: int
    rivals: tuple[int, ...]


class Decider:
    def __init__(self, examples: Sequence[Example], vocabulary: int) -> None:
        self._vocabulary = vocabulary
        self._answers = sorted({example.answer.tokens for example in examples})
        # Keyed by hash, so that long answers do not cost their length squared.
        self._following: dict[int, set[int]] = defaultdict(set)
        for tokens in self._answers:
            for position, token in enumerate(tokens):
                self._following[hash(tokens[:position])].add(token)

    @property
    def tokens(self) -> list[int]:
        """Every token that a decision can have as its right one."""
        return sorted({token for tokens in self._answers for token in tokens})

    def decide(self, readings: Sequence[Reading]) -> Decision:
        answer = readings[0]
        tokens = answer.option.tokens
        if len(readings) > 1:
            # An answer that is a prefix of its distractor never parts from it: its last token stands in.
            parting = shared_length(tokens, strongest_distractor(readings).option.tokens)
            position = min(parting, len(tokens) - 1)
        else:
            position = self._first_choice(tokens) if (wrong := answer.first_wrong) is None else wrong
        return Decision(answer.slots[position], tokens[position], self._rivals(readings, position))

    def _first_choice(self, tokens: Tokens) -> int:
        return next((at for at in range(len(tokens)) if len(self._following[hash(tokens[:at])]) > 1), 0)

    def _rivals(self, readings: Sequence[Reading], position: int) -> tuple[int, ...]:
        before, right = readings[0].option.tokens[:position], readings[0].option.tokens[position]
        others = [reading.option.tokens for reading in readings[1:]]
        rivals = {own[position] for own in others if len(own) > position and own[:position] == before} - {
            right
        }
        if not rivals and len(self._following[hash(before)]) <= _MOST_ANSWER_RIVALS + 1:
            rivals = self._following[hash(before)] - {right}
        if not rivals:
            likeliest = [token for token in readings[0].wrong_tokens(position) if token < self._vocabulary]
            rivals = set(likeliest[:_LIKELIEST_RIVALS]) or {(right + 1) % self._vocabulary}
        return tuple(sorted(rivals))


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
