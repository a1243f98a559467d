"""`rasteer diagnose`"""

import os
from dataclasses import replace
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
    """Score every head and neuron on a task's train rows, and look for the failure's culprits.

    With `output`, also save the result there.
    """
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
        splits = encode_splits(runner, rows)
        result = diagnosis_of(
            runner, rows, splits["train"], components, ranking, promotion_threshold, top, command
        )
        result = _with_culprits(runner, result, splits["train"], splits["dev"], seed)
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
    from rasteer.diagnosis.tokens import describe

    scores = diagnose_components(runner, train, components, promotion)
    names = [
        scores.name(index)
        for kind in ("heads", "neurons")
        for index in scores.ranked(kind, ranking)[:TOP].tolist()
    ]
    sound = [entry["name"] for entry in scores.sound_entries() or ()]
    names += [name for letter in "HN" for name in [own for own in sound if letter in own][:TOP]]
    pushing = [entry["name"] for sign in (1, -1) for entry in scores.pushing(sign, TOP)]
    at_mistakes = set(pushing) - set(sound)
    descriptions, promotes = describe(runner, train, list(dict.fromkeys(names + pushing)), at_mistakes)
    model, about = describe_model(runner), describe_task(task)
    return Diagnosis(
        model, about, scores, ranking, promotion, top, promotes, command, descriptions=descriptions
    )


def _with_culprits(
    runner: "Runner", result: Diagnosis, train: "list[Example]", dev: "list[Example]", seed: int
) -> Diagnosis:
    from rasteer.diagnosis.culprits import find_culprits
    from rasteer.diagnosis.tokens import describe

    culprits = find_culprits(
        runner, train, result.scores.failed.tolist(), dev, result.scores.components, seed
    )
    new = [name for name in culprits.components if name not in result.descriptions]
    descriptions, promotes = describe(runner, train, new, at_mistakes=new)
    return replace(
        result,
        culprits=culprits,
        descriptions=result.descriptions | descriptions,
        promotes=result.promotes | promotes,
    )
