"""`rasteer.sweep`"""

import os
from collections.abc import Sequence
from typing import Any, Unpack

from rasteer.commands.opening import ModelOptions, check_choice, opened, plain_numbers
from rasteer.commands.preparing import (
    COMPONENTS,
    MATCHES,
    check_components,
    encode_splits,
    evaluation,
    need_rows,
    read_task,
)
from rasteer.diagnosis.scores import Ranking
from rasteer.errors import InputError
from rasteer.progress import track
from rasteer.results.simple import Sweep
from rasteer.tasks import SPLITS


@plain_numbers
def sweep(
    model: Any,
    task: Any,
    *,
    k: Sequence[int] = (5, 10, 20, 40, 60),
    gain: Sequence[float] = (1.2, 1.6, 2.0),
    components: str = "heads",
    metric: str = "f1",
    accuracy_threshold: float = 0.7,
    promotion_threshold: float = 0.5,
    split: str = "dev",
    match: str = "text",
    seed: int = 0,
    source_folder: str | os.PathLike | None = None,
    **options: Unpack[ModelOptions],
) -> Sweep:
    """Accuracy and KL with the top k components at one gain, for every pair of `k` and `gain`."""
    check_choice("components", components, COMPONENTS)
    check_choice("match", match, MATCHES)
    check_choice("split", split, SPLITS)
    if not k or not gain or min(k) < 1:
        raise InputError("k and gain each need at least one value, and each k must be at least 1.")
    ranking = Ranking(metric, accuracy_threshold)
    rows = read_task(task, seed, source_folder)
    need_rows(rows, "train")
    need_rows(rows, split)
    from rasteer.diagnosis.scan import diagnose_components
    from rasteer.measure.accuracy import score_gains
    from rasteer.measure.drift import drifts
    from rasteer.measure.guard import Guard
    from rasteer.methods.rank import ranked_names

    with opened(model, options) as runner:
        check_components(runner, components)
        examples = encode_splits(runner, rows, match)
        scores = diagnose_components(runner, examples["train"], components, promotion_threshold)
        names = ranked_names(scores, components, ranking, max(k))
        pairs = [(size, factor) for size in k for factor in gain]
        patches = [dict.fromkeys(names[:size], float(factor)) for size, factor in pairs]
        base, *scored = (
            evaluation(examples[split], score_gains(runner, examples[split], gains, "Scoring"), split, match)
            for gains in track([{}, *patches], "Sweeping")
        )
        moved = drifts(runner, Guard(runner, seed).held_out("choose"), list(map(runner.steer, patches)))
    points = [
        {"k": size, "gain": factor, "accuracy": result.accuracy, "groups": result.groups, "kl": drift.kl}
        for (size, factor), result, drift in zip(pairs, scored, moved, strict=True)
    ]
    return Sweep(runner.name, rows.name, components, base, points)
