"""The stages of `repair`, once the model is open."""

from collections.abc import Sequence
from dataclasses import replace

from rasteer.config.commands import DiagnoseConfig, RepairConfig
from rasteer.config.shared import RankingOptions
from rasteer.diagnosis.patch_parts import find_patch_parts
from rasteer.errors import log
from rasteer.measure.accuracy import Outcome, encoding_warnings, score_change
from rasteer.measure.examples import Example
from rasteer.measure.preview import sample_note
from rasteer.measure.replies import everyday_replies
from rasteer.measure.side_effects import free_generation, over_production
from rasteer.measure.statistics import changes
from rasteer.methods.context import Context
from rasteer.model.runner import Runner
from rasteer.patches.change import Change
from rasteer.pipeline import samples
from rasteer.pipeline.advice import advice, cautions, summary
from rasteer.pipeline.auto import method_and_verdict
from rasteer.pipeline.diagnose import diagnosis_of
from rasteer.pipeline.inputs import check_components, encode_inputs
from rasteer.pipeline.records import candidate_records, evaluation, patch_of, size_of
from rasteer.results.repair import Repair
from rasteer.selection.budget import Selection
from rasteer.tasks import Row, Task


def run_repair(
    runner: Runner, task: Task, keep: Sequence[str | Row], config: RepairConfig, command: str
) -> Repair:
    is_rank = config.method == "rank"
    components = config.components or ("heads" if is_rank else "both")
    check_components(runner, components)
    inputs = encode_inputs(runner, task, keep, config)
    context = inputs.context(("choose", "verdict")) if is_rank else inputs.context()
    warnings = [*task.warnings, *_first_look(context)]
    diagnosis = diagnosis_of(
        runner,
        task,
        context.train,
        context.diagnosis,
        DiagnoseConfig(**dict(RankingOptions.of(config))),
        command,
    )
    split = next(split for split in ("test", "dev", "train") if inputs.splits[split])
    method, verdict = method_and_verdict(context, config, has_test=split == "test")
    rows, finding = inputs.splits[split], verdict.finding
    before = context.base(rows)
    used = config.replace(method=method, components=components, bos=runner.encoder.bos)
    result = Repair(
        repaired=finding.reason is None,
        reason=finding.reason,
        message=finding.message,
        advice=advice(finding.reason, used, before),
        split=split,
        before=evaluation(rows, before, split, config.match),
        options=used.recorded(),
        command=command,
        diagnosis=diagnosis,
        verdict=finding.evidence,
        candidates=candidate_records(verdict.selection, config.match, finding.reason is None),
        template=runner.encoder.template_settings,
        warnings=warnings,
    )
    if not result.repaired:
        return samples.with_replies(result, context, rows, before, Change())
    return _with_patch(result, context, task, rows, verdict.selection)


def _first_look(context: Context) -> list[str]:
    """Say how the model does before the long work starts, and whether the rows' spelling is to blame."""
    log.info("%s", sample_note(context.runner.encoder, context.train[0]))
    split, rows = ("dev", context.dev) if context.dev else ("train", context.train)
    outcomes = context.base(rows)
    failing = sum(not outcome.correct(context.match) for outcome in outcomes)
    log.info("The model now fails %d of %d %s rows, by %s.", failing, len(rows), split, context.match)
    for warning in (warnings := encoding_warnings(rows, outcomes)):
        log.warning("%s", warning)
    return warnings


def _with_patch(
    result: Repair, context: Context, task: Task, rows: list[Example], selection: Selection
) -> Repair:
    assert selection.chosen and isinstance(selection.chosen.change, Change)
    change, before = selection.chosen.change, context.base(rows)
    after = score_change(context.runner, rows, change, "Scoring the patched model")
    result = samples.with_replies(result, context, rows, after, change)
    result = _with_effects(result, context, rows, after, change, selection)
    result = replace(
        result, message=summary(result), warnings=cautions(result, before, after) + result.warnings
    )
    patch = patch_of(context.runner, task, change, result)
    return replace(result, patch=patch, size=size_of(patch))


def _with_effects(
    result: Repair,
    context: Context,
    rows: list[Example],
    after: list[Outcome],
    change: Change,
    selection: Selection,
) -> Repair:
    assert selection.kl
    runner, before, steer = context.runner, context.base(rows), change.steer(context.runner)
    fixed, broken = changes(before, after, context.match)
    return replace(
        result,
        after=evaluation(rows, after, result.split, context.match),
        kl=selection.kl.kl,
        fixed=fixed,
        broken=broken,
        over_production=over_production(runner, rows, steer),
        generation=free_generation(runner, rows, steer),
        everyday=everyday_replies(runner, change),
        kept=samples.kept_figures(context, change),
        parts=find_patch_parts(runner, rows, change, context.seed),
        passages=samples.changed_passages(runner, selection.kl),
        leading_gains=samples.leading_gains(context, change.gains),
    )
