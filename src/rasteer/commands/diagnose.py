"""`rasteer diagnose`"""

import os
from typing import TYPE_CHECKING, Any, Unpack

from rasteer.commands.opening import ModelOptions, check_choice, check_range, opened, plain_numbers
from rasteer.commands.preparing import (
    COMPONENTS,
    check_components,
    command_line,
    describe_model,
    describe_task,
    encode_splits,
    keywords,
    need_rows,
    read_task,
)
from rasteer.diagnosis.scores import Ranking
from rasteer.results.diagnosis import Diagnosis
from rasteer.results.folder import check_free
from rasteer.tasks import Task

if TYPE_CHECKING:
    from rasteer.measure.examples import Example
    from rasteer.model.runner import Runner

TOP = 20


@plain_numbers
def diagnose(
    model: Any,
    task: Any,
    *,
    output: str | os.PathLike | None = None,
    force: bool = False,
    top: int = TOP,
    components: str = "both",
    metric: str = "f1",
    accuracy_threshold: float = 0.7,
    promotion_threshold: float = 0.5,
    near_top_only: bool = False,
    seed: int = 0,
    source_folder: str | os.PathLike | None = None,
    **options: Unpack[ModelOptions],
) -> Diagnosis:
    """Score every head and neuron on a task's train rows. With `output`, also save the result there."""
    settings = keywords(diagnose, locals())
    check_choice("components", components, COMPONENTS)
    check_range("top", top, 0)
    check_range("promotion_threshold", promotion_threshold, 0, 1)
    ranking = Ranking(metric, accuracy_threshold, near_top_only)
    check_free(output, force)
    rows = read_task(task, seed, source_folder)
    need_rows(rows, "train")
    with opened(model, options) as runner:
        check_components(runner, components)
        command = command_line(diagnose, [runner.name, rows.name], settings)
        train = encode_splits(runner, rows)["train"]
        result = diagnosis_of(runner, rows, train, components, ranking, promotion_threshold, top, command)
    return result if output is None else result.save(output, force=force)


def diagnosis_of(
    runner: "Runner",
    task: Task,
    train: "list[Example]",
    components: str,
    ranking: Ranking,
    promotion: float,
    top: int,
    command: str,
) -> Diagnosis:
    from rasteer.diagnosis.scan import diagnose_components
    from rasteer.diagnosis.tokens import promoted_tokens

    scores = diagnose_components(runner, train, components, promotion)
    names = [
        scores.name(index)
        for kind in ("heads", "neurons")
        for index in scores.ranked(kind, ranking)[:TOP].tolist()
    ]
    names += [entry["name"] for sign in (1, -1) for entry in scores.pushing(sign, TOP)]
    promotes = promoted_tokens(runner, train, list(dict.fromkeys(names)))
    return Diagnosis(
        describe_model(runner), describe_task(task), scores, ranking, promotion, top, promotes, command
    )
