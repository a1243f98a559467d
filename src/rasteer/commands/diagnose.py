"""`rasteer diagnose`"""

from typing import Any

from rasteer.commands.interface import command, command_line
from rasteer.commands.opening import opened
from rasteer.commands.preparing import need_rows, read_task
from rasteer.config.commands import DiagnoseConfig
from rasteer.results.diagnosis import Diagnosis
from rasteer.results.folder import check_free


@command
def diagnose(model: Any, task: Any, config: DiagnoseConfig) -> Diagnosis:
    """Show how a model fails on a task: which heads and neurons are sound, and which are the culprits."""
    check_free(config.output, config.force, makes_patch=False)
    rows = read_task(task, config)
    need_rows(rows, "train")
    from rasteer.pipeline.diagnose import run_diagnosis

    with opened(model, config) as runner:
        line = command_line("diagnose", [runner.name, rows.name], config)
        result = run_diagnosis(runner, rows, config, line)
    return result if config.output is None else result.save(config.output, force=config.force)
