"""`rasteer evaluate`"""

from typing import Any

from rasteer.commands.interface import command
from rasteer.commands.opening import opened
from rasteer.commands.preparing import need_rows, read_task
from rasteer.config.commands import EvaluateConfig
from rasteer.errors import log
from rasteer.patches.change import Change
from rasteer.patches.patch import Patch, as_patch
from rasteer.results.evaluation import Evaluation


@command
def evaluate(model: Any, task: Any, config: EvaluateConfig) -> Evaluation:
    """Measure accuracy on one split of a task, by group, with or without a patch."""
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


def _warn_of_another_split(patch: Patch, seed: int) -> None:
    made_with = patch.details.get("seed", seed)
    if made_with != seed:
        log.warning(
            "The patch was made with --seed %s. If rasteer split these rows, this split may hold rows "
            "that it was fitted on; pass the same seed.",
            made_with,
        )
