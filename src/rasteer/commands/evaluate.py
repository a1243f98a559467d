"""`rasteer evaluate`"""

import os
from typing import Any, Unpack

from rasteer.commands.opening import ModelOptions, check_choice, opened, plain_numbers
from rasteer.commands.preparing import MATCHES, evaluation, need_rows, read_task
from rasteer.errors import log
from rasteer.patches.change import Change
from rasteer.patches.patch import Patch, as_patch
from rasteer.results.simple import Evaluation
from rasteer.tasks import SPLITS


@plain_numbers
def evaluate(
    model: Any,
    task: Any,
    *,
    patch: Patch | str | os.PathLike | None = None,
    split: str = "test",
    match: str = "text",
    seed: int = 0,
    source_folder: str | os.PathLike | None = None,
    **options: Unpack[ModelOptions],
) -> Evaluation:
    """Accuracy on one split of a task, by group, with or without a patch."""
    check_choice("split", split, (*SPLITS, "all"))
    check_choice("match", match, MATCHES)
    steering = None if patch is None else as_patch(patch)
    rows = read_task(task, seed, source_folder, warn=False)
    need_rows(rows, split)
    if steering:
        _warn_of_another_split(steering, seed)
    from rasteer.measure.accuracy import score, warn_of_encoding
    from rasteer.measure.examples import encode_rows

    with opened(model, options, steering) as runner:
        examples = encode_rows(runner.encoder, rows.split(split), match)
        with (steering.change if steering else Change()).steer(runner)():
            outcomes = score(runner, examples)
    warn_of_encoding(examples, outcomes)
    return evaluation(examples, outcomes, split, match)


def _warn_of_another_split(patch: Patch, seed: int) -> None:
    made_with = patch.details.get("seed", seed)
    if made_with != seed:
        log.warning(
            "The patch was made with --seed %s. If rasteer split these rows, this split may hold rows "
            "that it was fitted on; pass the same seed.",
            made_with,
        )
