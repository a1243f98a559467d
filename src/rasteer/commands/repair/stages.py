"""The stages of `repair`, once the model is open."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import islice
from pathlib import Path

from rasteer.commands.diagnose.options import DiagnoseConfig
from rasteer.commands.diagnose.result import Diagnosis
from rasteer.commands.diagnose.stages import diagnosis_of
from rasteer.commands.evaluate.outcomes import evaluation
from rasteer.commands.repair import samples
from rasteer.commands.repair.advice import advice, cautions
from rasteer.commands.repair.auto import method_and_search
from rasteer.commands.repair.caveats import repairs_in
from rasteer.commands.repair.estimate import estimated_seconds
from rasteer.commands.repair.inputs import Sources, encode_inputs
from rasteer.commands.repair.options import RepairConfig
from rasteer.commands.repair.recording import candidate_records, patch_of, size_of
from rasteer.commands.repair.regressions import new_suite, replayed_rows, run_suites, seen_before, unused_name
from rasteer.commands.repair.result import Repair
from rasteer.commands.repair.rules import content_of, rule_warnings, with_answers
from rasteer.commands.repair.suite_file import Suite
from rasteer.commands.repair.traffic import on_written_prompts, with_changes
from rasteer.commands.shared.encoding import check_components
from rasteer.config.shared import RankingOptions
from rasteer.diagnosis.causal.patch_parts import find_patch_parts
from rasteer.diagnosis.interference.finding import find_interference
from rasteer.errors import log
from rasteer.measure.accuracy import encoding_warnings
from rasteer.measure.examples import Example
from rasteer.measure.facts import short_facts
from rasteer.measure.guard_prompts import PARTS
from rasteer.measure.kl import Divergence
from rasteer.measure.preview import sample_note
from rasteer.measure.records import Reason
from rasteer.measure.replies import everyday_replies
from rasteer.measure.side_effects import free_generation, over_production
from rasteer.measure.statistics import changes
from rasteer.methods.context import Context
from rasteer.model.execution.runner import Runner
from rasteer.patches.change import Change
from rasteer.patches.patch import Patch
from rasteer.progress import announce, heading
from rasteer.selection.coverage import coverage_of
from rasteer.selection.search import Search, proved_on_test
from rasteer.selection.verdict import sentences
from rasteer.tasks import Task
from rasteer.tasks.warnings import TOO_FEW

_STAGES = ("scoring", "repairing", "diagnosing", "testing", "reporting")
_DIAGNOSED_REPLIES = 8
_MEND = "Some failing rows could not be taught, as a warning says. Give their right replies with --mend."


def run_repair(
    runner: Runner,
    sources: Sources,
    old: Patch | None,
    suites: Sequence[Suite],
    config: RepairConfig,
    command: str,
    old_caveats: Sequence[Reason] = (),
) -> Repair:
    """`old` is a repair to add to, and `suites` are the rows that it gets right."""
    task = sources.task
    with _stage("scoring"):
        context, test = _prepare(runner, sources, old, suites, config)
        rows = test or context.dev or context.train
        warnings = [*task.warnings, *_first_look(context)]
        caveats = [*old_caveats, *seen_before(suites, test)]
    with _stage("repairing"):
        method, search = method_and_search(context, config, has_test=bool(test))
        config = config.replace(method=method)
    with _stage("diagnosing"):
        diagnosis = _diagnose(context, task, config, command)
    result = _summarise(context, rows, diagnosis, search, config)
    result = replace(result, caveats=caveats, warnings=[*map(sentences, caveats), *warnings])
    if not result.repaired:
        if any(warning.startswith("Left out") for warning in warnings):
            result = replace(result, advice=[_MEND, *result.advice])
        return samples.with_replies(result, context, rows, context.base(rows), context.earlier).judged()
    with _stage("testing"):
        chosen, kl = search.selection.chosen, search.selection.kl
        assert chosen and isinstance(chosen.change, Change) and kl
        change = context.earlier.then(chosen.change)
        after = context.outcomes(change, rows, "Scoring the patched model")
        evidence = proved_on_test(context, config, search.finding, test, change).evidence
        result = replace(result, verdict=evidence, coverage=coverage_of(context, config.new_task))
        result = _with_scores(result, context, rows, change, suites)
        result = with_changes(result, context, test, change, config.max_changed)
        if not (result.changes or result.measurements.rows_bound_harm):
            result = replace(result, traffic=on_written_prompts(context, change, config.max_changed))
    with _stage("reporting"):
        result = samples.with_replies(result, context, rows, after, change)
        result = _with_effects(result, context, rows, change, kl)
        suite = new_suite(context, unused_name(Path(task.name).name, suites), test, change, sources.rule)
    if result.is_unproved:  # The verdict says what is unproved.
        warnings = [warning for warning in warnings if not warning.startswith(TOO_FEW)]
    result = replace(result, warnings=[*cautions(result, context.base(rows), after), *warnings]).judged()
    if result.ship == "no":
        return replace(_vetoed(result), warnings=[*map(sentences, caveats), *warnings])
    patch = patch_of(context, task, change, result, repairs_in(old, suites) + 1)
    return replace(result, patch=patch, size=size_of(patch), suites=[*suites, suite])


def _vetoed(result: Repair) -> Repair:
    """No repair after all. What was measured stays, but for the fields that only a repair has."""
    vetoes = [reason for reason in result.reasons if reason["ship"] == "no"]
    errors = round((1 - result.before.accuracy) * result.before.rows)
    best = (
        f"On the {result.split} rows, that candidate fixed {result.fixed} of {errors} errors and broke "
        f"{result.broken}, at a KL of {result.kl:.2g}."
    )
    return replace(
        result,
        repaired=False,
        reason=vetoes[0]["kind"],
        message=" ".join([*(reason["finding"] for reason in vetoes), best]),
        advice=list(dict.fromkeys(reason["remedy"] for reason in vetoes)),
        reasons=[*vetoes, *result.caveats],
        after=None,
        kl=None,
        failures_after=None,
        candidates=[candidate | {"chosen": False} for candidate in result.candidates],
    )


def _stage(name: str) -> AbstractContextManager[None]:
    return heading(f"Stage {_STAGES.index(name) + 1} of {len(_STAGES)}, {name}")


def _components(config: RepairConfig) -> str:
    return config.components or ("heads" if config.method == "rank" else "both")


def _prepare(
    runner: Runner,
    sources: Sources,
    old: Patch | None,
    suites: Sequence[Suite],
    config: RepairConfig,
) -> tuple[Context, list[Example]]:
    """What the methods are given, and the test rows, which they are not."""
    check_components(runner, _components(config))
    inputs = encode_inputs(runner, sources, config)
    announce(estimated_seconds(runner, inputs.splits, sources.sample, config))
    context = inputs.context(
        ("choose", "verdict") if config.method == "rank" else PARTS, old.change if old else None
    )
    if old:
        tasks = [list(with_answers(context, rows)) for rows in replayed_rows(runner, suites, sources.task)]
        has_all = all(tasks) and len(suites) == repairs_in(old, suites)
        replayed = [row for rows in tasks for row in rows]
        context = replace(context, replayed=replayed, earlier_tasks=tasks if has_all else ())
    return context, inputs.splits["test"]


def _first_look(context: Context) -> list[str]:
    """Say how the model does before the long work starts, and whether the rows' spelling is to blame."""
    if not context.has_rules:
        log.info("%s", sample_note(context.runner.encoder, context.train[0]))
    split, rows = ("dev", context.dev) if context.dev else ("train", context.train)
    failing = len(context.wrong(rows))
    log.info("The model now fails %d of %d %s rows, by %s.", failing, len(rows), split, _measure(context))
    for warning in (warnings := [*encoding_warnings(rows, context.base(rows)), *rule_warnings(context)]):
        log.warning("%s", warning)
    return warnings


def _measure(context: Context) -> str:
    return "rule" if all(example.has_rule for example in context.train) else context.match


def _diagnose(context: Context, task: Task, config: RepairConfig, command: str) -> Diagnosis:
    """The lens plays no part in an update to whole replies, so there it reads one decision at most."""
    options = DiagnoseConfig(**dict(RankingOptions.of(config)))
    is_chat_update = config.method == "adapt" and all(example.is_whole_reply for example in context.train)
    if context.has_rules:
        answered = with_answers(context, context.train)
        rows = list(islice(answered, _DIAGNOSED_REPLIES))
        scores = context.diagnose(rows, "none")
    else:
        rows = context.train
        scores = (
            context.diagnosis if context.runner.anatomy.has_lens and not is_chat_update else context.margins
        )
    with context.base_model() as runner:
        diagnosis = diagnosis_of(runner, task, rows, scores, options, command)
        if diagnosis.has_components or context.has_rules or not context.traffic:
            return diagnosis
        found = find_interference(runner, rows, scores.failed.tolist(), context.seed)
    return replace(diagnosis, interference=found)


def _summarise(
    context: Context, rows: list[Example], diagnosis: Diagnosis, search: Search, config: RepairConfig
) -> Repair:
    """All that is known whether or not there is a repair."""
    finding, encoder = search.finding, context.runner.encoder
    before, split = context.base(rows), rows[0].row.split
    return Repair(
        repaired=finding.reason is None,
        reason=finding.reason,
        message=finding.message,
        advice=advice(finding.reason, config, before),
        split=split,
        before=evaluation(rows, before, split, _measure(context)),
        options=config.replace(components=_components(config), bos=encoder.bos).recorded(),
        command=diagnosis.command,
        diagnosis=diagnosis,
        verdict=finding.evidence,
        candidates=candidate_records(search.selection, config.match, finding.reason is None),
        template=encoder.template_settings,
    )


def _with_scores(
    result: Repair, context: Context, rows: list[Example], change: Change, suites: Sequence[Suite]
) -> Repair:
    """What the change does to rows: the task's, the kept ones and those of earlier repairs."""
    after = context.outcomes(change, rows, "Scoring the patched model")
    fixed, broken = changes(context.base(rows), after, context.match)
    return replace(
        result,
        after=evaluation(rows, after, result.split, _measure(context)),
        content=content_of(rows, context.base(rows), after),
        fixed=fixed,
        broken=broken,
        kept=samples.kept_figures(context, change),
        earlier=run_suites(context.runner, suites, context.earlier, change, held_out=True),
    )


def _with_effects(
    result: Repair, context: Context, rows: list[Example], change: Change, kl: Divergence
) -> Repair:
    runner, steer = context.runner, change.steer(context.runner)
    everyday, generation = everyday_replies(runner, change) if runner.encoder.is_chat else ([], None)
    has_components = result.diagnosis.has_components
    is_chat_task = all(example.is_whole_reply for example in rows)
    answered = [example for example in rows if example.answer.tokens]
    return replace(
        result,
        kl=kl.kl,
        over_production=over_production(runner, answered, steer),
        generation=generation if generation and is_chat_task else free_generation(runner, answered, steer),
        everyday=everyday,
        facts=short_facts(runner, change),
        parts=find_patch_parts(runner, rows, change, context.seed) if has_components else None,
        passages=samples.changed_passages(runner, kl),
        leading_gains=samples.leading_gains(context, change.gains) if has_components else [],
    )
