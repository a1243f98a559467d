"""`rasteer repair`"""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from rasteer.commands.opening import (
    ModelOptions,
    check_choice,
    check_grid,
    check_range,
    opened,
    plain_numbers,
)
from rasteer.commands.preparing import COMPONENTS, MATCHES, command_line, keywords, need_rows, read_task
from rasteer.diagnosis.scores import Ranking
from rasteer.errors import InputError
from rasteer.results.folder import check_free
from rasteer.results.repair import Repair
from rasteer.tasks import load_keep


@plain_numbers
def repair(
    model: Any,
    task: Any,
    *,
    output: str | os.PathLike | None = None,
    force: bool = False,
    method: str = "fit",
    max_kl: float = 0.01,
    keep: Any = None,
    components: str | None = None,
    match: str = "text",
    seed: int = 0,
    size: int = 1024,
    steps: int | None = None,
    margin: float | None = None,
    max_gain: float = 5.0,
    guard_tokens: int = 4096,
    k: Sequence[int] | None = None,
    gain: Sequence[float] | None = None,
    metric: str = "f1",
    accuracy_threshold: float = 0.7,
    promotion_threshold: float = 0.5,
    near_top_only: bool = False,
    min_error_drop: float = 0.1,
    alpha: float = 0.05,
    cross_validate_below: int = 100,
    source_folder: str | os.PathLike | None = None,
    **options: Unpack[ModelOptions],
) -> Repair:
    """Find gains that fix a task within a KL budget. With `output`, also save the result there.

    `model` is a hub id, a folder, or a loaded model (with `tokenizer=`), which is left as it was.
    `task` is a file, a built-in name, a list of dicts, a DataFrame or a dataset. When there is no
    repair, the result's `repaired` is False and its `message` says why.
    """
    settings, started = keywords(repair, locals()), time.monotonic()
    _check(settings)
    ranking = Ranking(metric, accuracy_threshold, near_top_only)
    check_free(output, force)
    rows = read_task(task, seed, source_folder)
    need_rows(rows, "train")
    kept = [] if keep is None else load_keep(keep)
    from rasteer.commands.repairing import Repairer

    with opened(model, options) as runner:
        command = command_line(repair, [runner.name, rows.name], settings)
        result = Repairer(runner, rows, kept, ranking, settings, command).run()
    result = replace(result, seconds=round(time.monotonic() - started, 1))
    return result if output is None else result.save(output, force=force)


def _check(settings: dict[str, Any]) -> None:
    check_choice("method", settings["method"], ("fit", "rank"))
    check_choice("match", settings["match"], MATCHES)
    check_choice("components", settings["components"] or "both", COMPONENTS)
    for name, low in (("max_kl", 0), ("cross_validate_below", 0), ("guard_tokens", 1)):
        check_range(name, settings[name], low)
    for name, low in (("steps", 1), ("margin", 0)):
        if settings[name] is not None:
            check_range(name, settings[name], low)
    check_range("size", settings["size"], 1, 8192)
    check_range("max_gain", settings["max_gain"], 1, 100)
    for name in ("promotion_threshold", "min_error_drop", "alpha"):
        check_range(name, settings[name], 0, 1)
    if settings["method"] != "rank" and (settings["k"] or settings["gain"]):
        raise InputError("--k and --gain belong to --method rank. For fit, see --size and --max-gain.")
    check_grid(settings["k"], settings["gain"])
