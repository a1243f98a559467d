"""The diagnosis of the same architecture with random weights: do sound components arise by chance?"""

import copy
from typing import Any

import torch

from rasteer.diagnosis.lens.scan import diagnose_components
from rasteer.diagnosis.lens.scores import Ranking
from rasteer.methods.context import Context
from rasteer.model.anatomy.parts import frozen
from rasteer.model.execution.runner import Runner


def control(context: Context) -> dict[str, dict[str, list[int]]]:
    """For "trained" and "random" weights, how many heads and neurons are accurate in 0, 1 ... groups."""
    runner = context.runner
    twin = _untrained(runner, context.seed)
    with frozen(twin):
        untrained = Runner(twin, runner.encoder.tokenizer, runner.name, runner.encoder.bos)
        scores = diagnose_components(untrained, context.train, "both", context.promotion_threshold)
    return {
        "trained": context.diagnosis.generality_counts(Ranking()),
        "random": scores.generality_counts(Ranking()),
    }


def _untrained(runner: Runner, seed: int) -> Any:
    """The architecture's own initialisation. It runs beside the model if there is room, else on the CPU."""
    model = runner.model.get_base_model() if hasattr(runner.model, "get_base_model") else runner.model
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        twin = type(model)._from_config(copy.deepcopy(model.config), dtype=runner.anatomy.dtype)
    if runner.device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(runner.device)
        if 1.5 * twin.get_memory_footprint() > free_bytes:
            return twin
    return twin.to(runner.device)
