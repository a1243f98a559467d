"""The stages of a harvest, in order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rasteer.errors import log
from rasteer.harvesting.cutting import cut_failures, cut_passes
from rasteer.harvesting.mending import mend, only_unfinished
from rasteer.harvesting.near_misses import near_misses
from rasteer.harvesting.rows import as_record, confirmed
from rasteer.harvesting.sampling import sample
from rasteer.harvesting.writing import Case, Output, Writer
from rasteer.tasks import Prompt

Solved = list[tuple[Case, Output]]


def gather(
    writer: Writer, prompts: Sequence[tuple[Prompt, str]], samples: int, temperature: float
) -> dict[str, Any]:
    """The fields of a `Harvest`."""
    cases = writer.cases(prompts)
    passing = [case for case in cases if case.output.passes]
    failing = [case for case in cases if not case.output.passes]
    log.info("%d of %d outputs fail the rule %s.", len(failing), len(cases), writer.rule.name)
    mended, unmended, cut_off = _mend_all(writer, failing)
    found = zip(unmended, sample(writer, unmended, samples, temperature), strict=True)
    failures = cut_failures(writer, mended + [(case, output) for case, output in found if output])
    passes = [
        replace(c, distractors=near_misses(writer.rule, c)) for c in cut_passes(writer, passing, failures)
    ]
    cuts = confirmed(writer.runner, failures + passes)
    with_row = {id(cut.case): cut for cut in cuts}
    mended_rows = sum(id(case) in with_row for case, _ in mended)
    sampled_rows = sum(id(case) in with_row for case in unmended)
    return {
        "model": writer.runner.name,
        "rule": writer.rule.name,
        "prompts": len(cases),
        "passing": len(passing),
        "failing": len(failing),
        "mended": mended_rows,
        "sampled": sampled_rows,
        "unsolved": len(failing) - mended_rows - sampled_rows,
        "cut_off": cut_off,
        "rows": [as_record(with_row[id(case)]) for case in cases if id(case) in with_row],
    }


def _mend_all(writer: Writer, failing: list[Case]) -> tuple[Solved, list[Case], int]:
    """Those that the rule mends, those that it cannot, and how many were merely unfinished."""
    mended, unmended, cut_off = [], [], 0
    for case in failing:
        output = mend(writer, case)
        if output is None:
            unmended.append(case)
        elif only_unfinished(writer.rule, case, output):
            cut_off += 1
        else:
            mended.append((case, output))
    return mended, unmended, cut_off
