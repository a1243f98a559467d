"""The stages of a harvest, in order."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rasteer.errors import log
from rasteer.harvesting.cutting import cut_failures, cut_passes, near_misses
from rasteer.harvesting.edits import Editor
from rasteer.harvesting.mending import mend, only_unfinished, sample
from rasteer.harvesting.rows import as_record, confirmed
from rasteer.harvesting.writing import Case, Output, Writer
from rasteer.scoring.by_rule import ByRule
from rasteer.scoring.gaming import gaming_warnings
from rasteer.tasks import Row
from rasteer.tasks.rules.custom import Mender

Solved = list[tuple[Case, Output]]


def gather(
    writer: Writer, rows: Sequence[Row], mender: Mender | None, samples: int, temperature: float
) -> dict[str, Any]:
    """The fields of a `Harvest`."""
    cases = writer.cases(rows)
    passing = [case for case in cases if case.output.passes]
    failing = [case for case in cases if not case.output.passes]
    log.info("%d of %d outputs fail the rule %s.", len(failing), len(cases), writer.rule.name)
    replies = [(ByRule(case.rule, case.start.row, writer.max_new_tokens), case.output.text) for case in cases]
    for warning in gaming_warnings(replies):
        log.warning("%s", warning)
    editor = Editor([case.output.text for case in passing], mender)
    mended, unmended, cut_off = _mend_all(writer, editor, failing)
    sampled = zip(unmended, sample(writer, unmended, samples, temperature), strict=True)
    failures = cut_failures(writer, mended + [(case, output) for case, output in sampled if output])
    passes = [
        replace(cut, distractors=near_misses(cut.case.rule, cut))
        for cut in cut_passes(writer, passing, failures)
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


def _mend_all(writer: Writer, editor: Editor, failing: list[Case]) -> tuple[Solved, list[Case], int]:
    """Those that are mended, those that are not, and how many were merely unfinished."""
    mended, unmended, cut_off = [], [], 0
    for case in failing:
        output = mend(writer, editor, case)
        if output is None:
            unmended.append(case)
        elif only_unfinished(case, output):
            cut_off += 1
        else:
            mended.append((case, output))
    return mended, unmended, cut_off
