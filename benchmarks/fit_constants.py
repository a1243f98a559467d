"""What each of `fit`'s optional mechanisms is worth: dev accuracy and KL without it, on three tasks."""

import argparse
from pathlib import Path
from unittest.mock import patch

from repairs import agreement, mislabelled

from rasteer.commands.opening import opened
from rasteer.config.commands import RepairConfig
from rasteer.config.methods import FitConfig, SamplerConfig
from rasteer.methods.context import interleaved
from rasteer.methods.fit import Fit
from rasteer.pipeline.inputs import encode_inputs
from rasteer.tasks import load_task

TURNED_OFF = {
    "nothing": {},
    "failing_share, most_boost": {"sampler": SamplerConfig(failing_share=0)},
    "replay_share, replay_after": {"sampler": SamplerConfig(replay_share=0)},
    "safe_weight": {"sampler": SamplerConfig(safe_weight=1e6)},
    "fading": {"fading": 1},
    "step_share": {"step_share": 1e6},
    "doubtful_lag, least_weight": {"least_weight": 1},
    "diagonal_damping": {"diagonal_damping": 0},
    "neighbourhood_weight": {"neighbourhood_weight": 0},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--size", type=int, default=1024)
    arguments = parser.parse_args()
    tasks = {
        "parens, mislabelled": mislabelled(arguments.data),
        "agreement": agreement(arguments.data),
        "arithmetic": "arithmetic",
    }
    config = RepairConfig(guard_tokens=2048)
    with opened(arguments.model, config) as runner:
        for name, rows in tasks.items():
            inputs = encode_inputs(runner, load_task(rows), [], config)
            inputs.splits.update({split: interleaved(own, 0)[:200] for split, own in inputs.splits.items()})
            context = inputs.context()
            for removed, changes in TURNED_OFF.items():
                own = FitConfig(steps=arguments.steps, size=arguments.size, **changes)
                with patch.object(FitConfig, "of", return_value=own):
                    fitted = Fit(context, config).propose(context.train, False)[-1]
                fitted.outcomes = context.score(fitted, context.dev, "Scoring")
                print(f"| {name} | {removed} | {fitted.accuracy('text'):.1%} | {fitted.kl:.3g} |", flush=True)


if __name__ == "__main__":
    main()
