"""With `harvest --samples`: another output that passes, as close to the failing one as can be found."""

from collections.abc import Sequence

from rasteer.commands.harvest.writing import Case, Output, Start, Writer
from rasteer.scoring.content import is_echo
from rasteer.tasks.rules.custom import question_of

# How far into the rest of the failing output each sample begins. The mistake may be the very first token.
_DEPTHS = (0.0, 0.5, 0.0, 0.75, 0.0, 0.25)


def sample(writer: Writer, cases: Sequence[Case], samples: int, temperature: float) -> dict[Case, Output]:
    """For each case that gets one, the passing sample that parts from its output nearest to the mistake."""
    best: dict[Case, Output] = {}
    for turn in range(samples):
        depth = _DEPTHS[turn % len(_DEPTHS)]
        starts = {case: start for case in cases if (start := _later_start(case, best.get(case), depth))}
        label = f"Sampling, round {turn + 1} of {samples}"
        outputs = writer.write(list(starts.values()), label, temperature, turn)
        for case, output in zip(starts, outputs, strict=True):
            if output.passes and _is_useful(case, output):
                best[case] = output
    return {case: best[case] for case in cases if case in best}


def _is_useful(case: Case, sampled: Output) -> bool:
    is_cut = case.output.spelled.startswith(sampled.spelled)
    return not (is_cut or is_echo(question_of(case.scorer.row), sampled.text))


def _later_start(case: Case, best: Output | None, depth: float) -> Start | None:
    """A start past the place where `best` parts, so that any passing sample from it is an improvement."""
    reached = case.parting(best) if best else -1
    borders = [place for place in case.borders if reached < place < max(len(case.output.spelled), 1)]
    return case.start_at(borders[int(depth * len(borders))]) if borders else None
