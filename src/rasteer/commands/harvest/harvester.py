"""The stages of a harvest, in order."""

from collections.abc import Sequence
from dataclasses import replace

from rasteer.commands.harvest.cutting import cut_failures, cut_passes, near_misses
from rasteer.commands.harvest.result import Harvest
from rasteer.commands.harvest.rows import as_record, confirmed
from rasteer.commands.harvest.sampling import sample
from rasteer.commands.harvest.writing import Case, Output, Writer
from rasteer.errors import log
from rasteer.mending.edits import Editor, Unmended, left_out_warnings
from rasteer.scoring.gaming import gaming_warnings
from rasteer.tasks import Row
from rasteer.tasks.rules.custom import Mender


def gather(
    writer: Writer, rows: Sequence[Row], mender: Mender | None, samples: int, temperature: float
) -> Harvest:
    cases = writer.cases(rows)
    passing = [case for case in cases if case.output.passes]
    failing = [case for case in cases if not case.output.passes]
    log.info("%d of %d outputs fail the rule %s.", len(failing), len(cases), writer.rule.name)
    editor = Editor([(case.scorer, case.output.text, case.output.passes) for case in cases], mender)
    targets = {
        case: editor.target(case.scorer, case.output.text, not case.output.cut_off) for case in failing
    }
    for warning in gaming_warnings([(case.scorer, case.output.text) for case in cases]):
        log.warning("%s", warning)
    mended = {case: _as_output(writer, case, text) for case, text in targets.items() if isinstance(text, str)}
    sampled = sample(writer, [case for case in failing if case not in mended], samples, temperature)
    failures = cut_failures(writer, mended | sampled)
    passes = [replace(cut, distractors=near_misses(cut)) for cut in cut_passes(writer, passing, failures)]
    cuts = {cut.case: cut for cut in confirmed(writer.runner, failures + passes)}
    left = [cuts[case].answer if case in cuts else target for case, target in targets.items()]
    for warning in left_out_warnings(left):
        log.warning("%s", warning)
    return Harvest(
        model=writer.runner.name,
        rule=writer.rule.name,
        prompts=len(cases),
        passing=len(passing),
        failing=len(failing),
        mended=sum(case in cuts for case in mended),
        sampled=sum(case in cuts for case in sampled),
        unsolved=sum(case not in cuts for case in failing),
        cut_off=left.count(Unmended.CUT_OFF),
        rows=[as_record(cuts[case]) for case in cases if case in cuts],
    )


def _as_output(writer: Writer, case: Case, text: str) -> Output:
    """Where the edit only cuts the output short, the answer is to stop: by a newline, if that will do."""
    failed, end = case.output, writer.end_of(case.prompt)
    if not failed.text.startswith(text):
        # A raw output that the rule clipped has no end, and needs none.
        return Output(text, end if failed.cut_off and case.prompt.messages else failed.end, True)
    going_on = f"{text}\nx"
    is_clipped = case.scorer.rule.clip(case.prompt.opening, going_on) != going_on
    return Output(text, "\n" if is_clipped and not failed.text.startswith(text + "\n") else end, True)
