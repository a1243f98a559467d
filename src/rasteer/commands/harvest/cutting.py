"""Choosing the stretch of a passing output that becomes a row's answer.

Most tokens of an output are free choices, such as names and values. `fit` pushes on every token of an
answer, so an answer holds only those that decide between passing and failing.
"""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from rasteer.commands.harvest.writing import Case, Output, Writer
from rasteer.model.chat.encoding import shared_length
from rasteer.scoring.exact import settle

_TRIALS = 3


@dataclass(frozen=True)
class Cut:
    """The answer is `target.spelled[first:last]`, and what comes before it joins the prompt."""

    case: Case
    target: Output
    first: int
    last: int
    distractors: tuple[str, ...] = ()

    @property
    def answer(self) -> str:
        return self.target.spelled[self.first : self.last]


def cut_failures(writer: Writer, solved: Mapping[Case, Output]) -> list[Cut]:
    """Each answer runs from the parting until the model, left to go on alone, passes the rule."""
    cuts = [
        _reaching_past(writer, Cut(case, target, case.parting(target), 0), case.output)
        for case, target in solved.items()
    ]
    waiting = list(range(len(cuts)))
    for _ in range(_TRIALS):
        waiting = [index for index in waiting if cuts[index].last < len(cuts[index].target.text)]
        starts = [writer.encoded_start(cuts[i].case, cuts[i].target.text[: cuts[i].last]) for i in waiting]
        outputs = writer.write(starts, "Trying the answers")
        failed = {index: output for index, output in zip(waiting, outputs, strict=True) if not output.passes}
        for index, output in failed.items():
            cuts[index] = _reaching_past(writer, cuts[index], output)
        waiting = list(failed)
    for index in waiting:
        cuts[index] = replace(cuts[index], last=len(cuts[index].target.spelled))
    return cuts


def cut_passes(writer: Writer, cases: Sequence[Case], failures: Sequence[Cut]) -> list[Cut]:
    """Cut each passing output at a token like those that decide the failures.

    Without such rows, the cheapest repair is to say the failures' answers everywhere.
    """
    cases = [case for case in cases if case.output.spelled]
    if 2 * sum(not cut.target.text[cut.last :].strip() for cut in failures) > len(failures):
        return [_at_the_end(case) for case in cases]
    contested = Counter(piece for cut in failures for piece in _contested(writer, cut))
    common = Counter(piece for case in cases for piece in _pieces(case))
    # A token that every output holds, such as a newline, would otherwise take nearly all the rows.
    weights = {piece: contested[piece] / count for piece, count in common.items()}
    depths = [cut.case.borders[cut.first] for cut in failures]
    return [_comparable(case, weights, depths, writer.seed) for case in cases]


def _at_the_end(case: Case) -> Cut:
    """Where failures lie in how outputs end, a like token in the middle is a free choice, not a decision."""
    content = len(case.output.text.rstrip())
    first = max((border for border in case.borders if border < content), default=0)
    return Cut(case, case.output, first, len(case.output.spelled))


def _comparable(case: Case, weights: dict[str, float], depths: list[int], seed: int) -> Cut:
    text, borders = case.output.spelled, _output_borders(case)
    if not depths:
        return Cut(case, case.output, 0, len(text))
    rng = random.Random(f"{seed} {case.prompt.key}")
    odds = [weights[piece] for piece in _pieces(case)]
    token = rng.choices(range(len(odds)), odds)[0] if any(odds) else min(rng.choice(depths), len(odds) - 1)
    return Cut(case, case.output, borders[token], _stop(text, borders[token], borders[token + 1 :]))


def _pieces(case: Case) -> list[str]:
    return [case.output.spelled[first:last] for first, last in pairwise(_output_borders(case))]


def _output_borders(case: Case) -> list[int]:
    return sorted({*case.borders, len(case.output.spelled)})


def _contested(writer: Writer, cut: Cut) -> list[str]:
    """The model's wrong token at the parting, and the right one."""
    wrong, right = cut.case.output.spelled, cut.target.spelled
    place = shared_length(wrong, right)
    spellings = (wrong, _output_borders(cut.case)), (right, [0, *writer.encoded_borders(cut.case, right)])
    return [text[a:b] for text, borders in spellings for a, b in pairwise(borders) if a <= place < b]


def _reaching_past(writer: Writer, cut: Cut, failed: Output) -> Cut:
    """Lengthen the answer to cover the token where `failed` leaves the target."""
    text = cut.target.spelled
    place = shared_length(failed.spelled, text)
    later = [border for border in writer.encoded_borders(cut.case, text) if border > place]
    return replace(cut, last=_stop(text, cut.first, later))


def _stop(text: str, first: int, borders: list[int]) -> int:
    """The first border that is not inside a word or a run of symbols, since an answer must not run on."""
    return next((last for last in borders if settle(text[first:last], text[first:], True)), len(text))


def near_misses(cut: Cut) -> tuple[str, ...]:
    """The answer with its last visible character dropped, and doubled, wherever the output then fails.

    Without such distractors a passing row demands the very output that the model gave, and a patch that
    writes another valid one seems to break it.
    """
    text = cut.target.text
    place = len(text[: cut.last].rstrip()) - 1
    # An answer in the middle of an output is a prefix of both valid and invalid ones.
    if place < cut.first or text[cut.last :].strip():
        return ()
    misses = []
    for edit in ("", 2 * text[place]):
        output = text[:place] + edit + text[place + 1 :]
        if not cut.case.scorer.passes(output):
            misses.append((output + cut.target.end)[cut.first : cut.last + len(edit) - 1])
    return tuple(miss for miss in misses if miss)
