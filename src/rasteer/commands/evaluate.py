"""`rasteer evaluate`"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from rasteer.commands.interface import command
from rasteer.commands.opening import opened
from rasteer.commands.preparing import need_rows, read_task
from rasteer.config.base import flag_of
from rasteer.config.commands import EvaluateConfig
from rasteer.config.shared import ModelOptions
from rasteer.errors import InputError, log
from rasteer.patches.change import Change
from rasteer.patches.patch import Patch, as_patch
from rasteer.results.evaluation import Evaluation
from rasteer.serving.address import is_url, parse_address

_SERVER_OPTIONS = ("served_model", "api_key_env", "concurrency", "timeout", "retries", "extra_fields")


@command
def evaluate(model: Any, task: Any, config: EvaluateConfig) -> Evaluation:
    """Measure accuracy on one split of a task, by group, with or without a patch.

    `model` may also be the URL of an OpenAI-style server, such as http://localhost:8080/v1.
    """
    return _served(model, task, config) if is_url(model) else _local(model, task, config)


def _served(url: str, task: Any, config: EvaluateConfig) -> Evaluation:
    if config.patch is not None:
        raise InputError(
            "--patch cannot be applied to a server. Export the patch, serve the export, and evaluate that."
        )
    _refuse(config, ModelOptions.model_fields, "applies to a model that rasteer loads, not to a server")
    address = parse_address(url, config.api_key_env)
    rows = read_task(task, config, warn=False)
    need_rows(rows, config.split)
    from rasteer.measure.statistics import accuracy
    from rasteer.serving.scoring import score_served

    served = score_served(address, rows.split(config.split), config)
    unknown: dict[str, Any] = {"respelled": 0, "by_tokens": {"accuracy": None, "groups": {}}}
    unknown["group_respelled"] = {own.row.group: 0 for own in served.marked}
    return Evaluation(
        **accuracy(served.marked, served.marked, config.match) | unknown,
        split=config.split,
        match=config.match,
        server=address.url,
        served_model=served.model,
        failed=len(served.failed),
        group_failed=dict(Counter(own.row.group for own in served.failed)),
        failures=served.causes,
    )


def _local(model: Any, task: Any, config: EvaluateConfig) -> Evaluation:
    _refuse(config, _SERVER_OPTIONS, "applies only to a server, whose URL starts with http:// or https://")
    patch = None if config.patch is None else as_patch(config.patch)
    rows = read_task(task, config, warn=False)
    need_rows(rows, config.split)
    if patch:
        _warn_of_another_split(patch, config.seed)
    from rasteer.measure.accuracy import encoding_warnings, score
    from rasteer.measure.examples import encode_rows
    from rasteer.measure.preview import chat_note
    from rasteer.pipeline.records import evaluation

    with opened(model, config, patch) as runner:
        examples = encode_rows(runner.encoder, rows.split(config.split), config.match)
        if note := chat_note(runner.encoder, rows.rows):
            log.info("%s", note)
        with (patch.change if patch else Change()).steer(runner)():
            outcomes = score(runner, examples)
    for warning in encoding_warnings(examples, outcomes):
        log.warning("%s", warning)
    return evaluation(examples, outcomes, config.split, config.match)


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
