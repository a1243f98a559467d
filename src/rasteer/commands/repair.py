"""`rasteer repair`"""

import time
from dataclasses import replace
from typing import Any

from rasteer.commands.interface import command, command_line
from rasteer.commands.opening import opened
from rasteer.commands.preparing import need_rows, read_task
from rasteer.config.commands import RepairConfig
from rasteer.errors import log
from rasteer.patches.patch import as_patch
from rasteer.results.folder import check_free
from rasteer.results.regressions import REGRESSIONS, suites_beside
from rasteer.results.repair import Repair
from rasteer.tasks import load_keep


@command
def repair(model: Any, task: Any, config: RepairConfig) -> Repair:
    """Find the smallest change that fixes a task within a KL budget; write a patch and a report.

    `model` is a hub id, a folder, or a loaded model (with `tokenizer=`), which is left as it was.
    `task` is a file, a built-in name, a list of dicts, a DataFrame or a dataset. When there is no
    repair, the result's `repaired` is False and its `message` says why.
    """
    started = time.monotonic()
    check_free(config.output, config.force)
    rows = read_task(task, config)
    need_rows(rows, "train")
    kept = [] if config.keep is None else load_keep(config.keep, config.chat)
    earlier = None if config.patch is None else as_patch(config.patch)
    suites = suites_beside(config.patch)
    if earlier and not suites:
        log.warning(
            "No %s lies beside the earlier patch, so its task is neither guarded nor checked.", REGRESSIONS
        )
    from rasteer.pipeline.repair import run_repair

    with opened(model, config, earlier) as runner:
        line = command_line("repair", [runner.name, rows.name], config)
        result = run_repair(runner, rows, kept, earlier, suites, config, line)
    result = replace(result, seconds=round(time.monotonic() - started, 1))
    return result if config.output is None else result.save(config.output, force=config.force)
