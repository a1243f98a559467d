"""Under a rule: the last layer's update beside the deep one, on the same dev rows and seeds. docs/method.md

Each is trained once on the train rows, and weakened if it is over the budget. No test row is used.
"""

import argparse
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import mean
from unittest.mock import patch

from chats import SMOL
from rules import TASKS, words_kept

from rasteer.commands.repair.inputs import Sources, encode_inputs
from rasteer.commands.repair.options import RepairConfig
from rasteer.commands.shared.opening import opened
from rasteer.commands.shared.preparing import read_rule, read_task
from rasteer.methods.adapt import Adapt, method
from rasteer.methods.context import Context


def trial(context: Context, config: RepairConfig, is_deep: bool) -> str:
    before, started = context.base(context.dev), time.process_time()
    with patch.object(method, "last_site", return_value=None) if is_deep else nullcontext():
        candidate = Adapt(context, config).propose(context.train, False)[0]
    seconds = time.process_time() - started
    pairs = list(zip(before, context.score(candidate, context.dev, "Scoring"), strict=True))
    passed, failed = ([pair for pair in pairs if pair[0].by_text == side] for side in (True, False))
    return (
        f"{sum(new.by_text for _, new in failed)} of {len(failed)} | "
        f"{sum(not new.by_text for _, new in passed)} of {len(passed)} | "
        f"{sum(old.said == new.said for old, new in passed)} of {len(passed)} | "
        f"{mean(words_kept(old.said, new.said) for old, new in pairs):.0%} | "
        f"{candidate.kl:.2g} | {seconds:.0f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    arguments = parser.parse_args()
    print("| task | seed | update | fixed | broken | same | words kept | KL | training |")
    with opened(arguments.model, RepairConfig()) as runner:
        for seed in arguments.seeds:
            for task in arguments.tasks:
                rule = f"{arguments.data / 'rules.py'}:{task.replace('-', '_')}"
                config = RepairConfig(validate=rule, seed=seed)
                rows = read_task(arguments.data / f"{task}.jsonl", config, answers=False)
                context = encode_inputs(runner, Sources(rows, rule=read_rule(config)), config).context()
                context.base(context.train)
                for name in ("last layer", "deep"):
                    figures = trial(context, config, name == "deep")
                    print(f"| {task} | {seed} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
