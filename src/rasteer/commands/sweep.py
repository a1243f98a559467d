"""`rasteer.sweep`"""

from typing import Any

from rasteer.commands.interface import command
from rasteer.commands.opening import opened
from rasteer.commands.preparing import need_rows, read_task
from rasteer.config.commands import SweepConfig
from rasteer.results.evaluation import Sweep


@command
def sweep(model: Any, task: Any, config: SweepConfig) -> Sweep:
    """Measure accuracy and KL with the top k components at one gain, for every pair of `k` and `gain`."""
    rows = read_task(task, config)
    need_rows(rows, "train")
    need_rows(rows, config.split)
    from rasteer.pipeline.sweep import run_sweep

    with opened(model, config) as runner:
        return run_sweep(runner, rows, config)
