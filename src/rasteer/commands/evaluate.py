"""`rasteer evaluate`"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rasteer.commands.interface import command
from rasteer.commands.opening import opened, patch_caveats
from rasteer.commands.preparing import need_rows, read_rule, read_task
from rasteer.config.base import flag_of
from rasteer.config.commands import EvaluateConfig
from rasteer.config.shared import ModelOptions
from rasteer.errors import InputError, log
from rasteer.patches.change import Change
from rasteer.patches.patch import Patch, as_patch
from rasteer.results.evaluation import Evaluation, FailingReply
from rasteer.serving.address import is_url, parse_address
from rasteer.tasks import Row, Rule

_FAILING_SHOWN = 3
_SERVER_OPTIONS = ("served_model", "api_key_env", "concurrency", "timeout", "retries", "extra_fields")


@command
def evaluate(model: Any, task: Any, config: EvaluateConfig) -> Evaluation:
    """Measure accuracy on one split of a task, by group, with or without a patch.

    `model` may also be the URL of an OpenAI-style server, such as http://localhost:8080/v1.
    With `validate`, rows need no answers: a reply is right if it ends, and passes every rule.
    """
    return _served(model, task, config) if is_url(model) else _local(model, task, config)


def _served(url: str, task: Any, config: EvaluateConfig) -> Evaluation:
    if config.patch is not None:
        raise InputError(
            "--patch cannot be applied to a server. Export the patch, serve the export, and evaluate that."
        )
    _refuse(config, ModelOptions.model_fields, "applies to a model that rasteer loads, not to a server")
    address = parse_address(url, config.api_key_env)
    rule, rows, split = _read(task, config)
    from rasteer.measure.statistics import accuracy
    from rasteer.serving.scoring import score_served

    served = score_served(address, rows, config, rule)
    failing = [
        FailingReply(where=one.row.where, reply=address.redacted(one.reply.text), ended=one.reply.ended)
        for one in served.marked
        if (rule or one.row.rules) and not one.by_text
    ]
    scores = accuracy(served.marked, [one.row.group for one in served.marked], config.match)
    return replace(
        _evaluation(scores, failing, rule, split, config.match),
        respelled=0,
        by_tokens={"accuracy": None, "groups": {}},  # type: ignore[typeddict-item]
        group_respelled={marked.row.group: 0 for marked in served.marked},
        server=address.url,
        served_model=served.model and address.redacted(served.model),
        failed=len(served.failed),
        group_failed=dict(Counter(failure.row.group for failure in served.failed)),
        failures=served.causes,
    )


def _local(model: Any, task: Any, config: EvaluateConfig) -> Evaluation:
    _refuse(config, _SERVER_OPTIONS, "applies only to a server, whose URL starts with http:// or https://")
    patch = None if config.patch is None else as_patch(config.patch)
    rule, rows, split = _read(task, config)
    if patch:
        _warn_of_another_split(patch, config.seed)
    from rasteer.measure.accuracy import encoding_warnings, score
    from rasteer.measure.examples import encode_rows
    from rasteer.measure.preview import chat_note
    from rasteer.measure.statistics import accuracy

    with opened(model, config, patch) as runner:
        examples = encode_rows(runner.encoder, rows, config.match, True, rule, config.max_new_tokens)
        if note := chat_note(runner.encoder, rows):
            log.info("%s", note)
        with (patch.change if patch else Change()).steer(runner)():
            outcomes = score(runner, examples)
        caveats = patch_caveats(runner, patch)
    for warning in encoding_warnings(examples, outcomes):
        log.warning("%s", warning)
    failing = [
        FailingReply(where=example.row.where, reply=outcome.said, ended=outcome.ended)
        for example, outcome in zip(examples, outcomes, strict=True)
        if example.has_rule and not outcome.by_text
    ]
    scores = accuracy(outcomes, [row.group for row in rows], config.match)
    return replace(_evaluation(scores, failing, rule, split, config.match), warnings=caveats)


def _read(source: Any, config: EvaluateConfig) -> tuple[Rule | None, list[Row], str]:
    """The rule, the rows to score, and their split."""
    if config.validate:
        _refuse(config, ["match"], "compares replies with answers, which --validate does without")
    rule = read_rule(config)
    task, split = read_task(source, config, warn=False, answers=rule is None), config.split
    if not (rule or any(row.rules for row in task.rows)):
        _refuse(config, ["max_new_tokens"], "applies only to replies that a rule judges. Add --validate")
    if not (task.split(split) or task.marked_splits or "split" in config.model_fields_set):
        log.info("The rows are too few to split, so all are scored.")
        split = "all"
    need_rows(task, split)
    return rule, task.split(split), split


def _evaluation(
    scores: dict[str, Any], failing: list[FailingReply], rule: Rule | None, split: str, match: str
) -> Evaluation:
    return Evaluation(
        **scores,
        split=split,
        match="rule" if rule else match,
        rule=rule.name if rule else None,
        cut_off=sum(not failure["ended"] for failure in failing),
        failing=failing[:_FAILING_SHOWN],
    )


def _refuse(config: EvaluateConfig, options: Iterable[str], reason: str) -> None:
    for name in options:
        if getattr(config, name) != EvaluateConfig.model_fields[name].default:
            raise InputError(f"{flag_of(name)} {reason}.")


def _warn_of_another_split(patch: Patch, seed: int) -> None:
    made_with = patch.details.get("seed", seed)
    if made_with != seed:
        log.warning(
            "The patch was made with --seed %s. If rasteer split these rows, this split may hold rows "
            "that it was fitted on; pass the same seed.",
            made_with,
        )
