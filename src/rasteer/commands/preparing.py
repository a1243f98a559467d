"""From a task to examples that the model can be asked, with a word to the user on what was read."""

import inspect
import os
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rasteer.config.shared import TaskOptions
from rasteer.errors import InputError, log
from rasteer.results.simple import Evaluation
from rasteer.tasks import SPLITS, Task, load_task

if TYPE_CHECKING:
    from rasteer.measure.accuracy import Outcome
    from rasteer.measure.examples import Example
    from rasteer.model.runner import Runner

MATCHES = ("text", "tokens", "prefix", "json")
COMPONENTS = ("heads", "neurons", "both")


def read_task(source: Any, seed: int, source_folder: str | os.PathLike | None, warn: bool = True) -> Task:
    if seed < 0:
        raise InputError(f"seed must be at least 0, not {seed}.")
    return task_of(source, TaskOptions(seed=seed, source_folder=source_folder), warn)


def task_of(source: Any, config: TaskOptions, warn: bool = True) -> Task:
    task = load_task(source, **dict(TaskOptions.of(config)))
    parts = ", ".join(f"{len(task.split(split)):,} {split}" for split in SPLITS)
    groups = ", ".join(task.groups[:8]) + (" ..." if len(task.groups) > 8 else "")
    log.info(
        "Read %s rows from %s: %s. Groups (%d): %s.",
        f"{len(task.rows):,}",
        task.name,
        parts,
        len(task.groups),
        groups,
    )
    for warning in task.warnings if warn else ():
        log.warning("%s", warning)
    return task


def need_rows(task: Task, split: str) -> None:
    if not task.split(split):
        hint = (
            " Choose another part with --split." if split != "train" else ' Mark some with "split": "train".'
        )
        raise InputError(f"{task.name} has no {split} rows.{hint}")


def encode_splits(runner: "Runner", task: Task, match: str = "text") -> "dict[str, list[Example]]":
    """Every row is encoded before any work, so that one past the context is refused at once."""
    from rasteer.measure.examples import encode_rows

    examples = encode_rows(runner.encoder, task.rows, match)
    return {split: [example for example in examples if example.row.split == split] for split in SPLITS}


def check_components(runner: "Runner", components: str) -> None:
    span = runner.shape.span(components)
    if span.start == span.stop:
        other = "heads" if components == "neurons" else "neurons"
        raise InputError(f"This model has no {components} that can be scaled. Use --components {other}.")


def evaluation(
    examples: "Sequence[Example]", outcomes: "Sequence[Outcome]", split: str, match: str
) -> Evaluation:
    from rasteer.measure.statistics import accuracy

    return Evaluation(split=split, match=match, **accuracy(examples, outcomes, match))


def describe_model(runner: "Runner") -> dict[str, Any]:
    return {"name": runner.name, "shape": runner.shape.to_dict(), "skipped": runner.anatomy.skipped}


def describe_task(task: Task) -> dict[str, Any]:
    rows = {split: len(task.split(split)) for split in SPLITS}
    return {
        "name": task.name,
        "hash": task.hash,
        "rows": rows,
        "groups": task.groups,
        "warnings": list(task.warnings),
    }


def keywords(function: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments of a call of `function`, from its `locals()`, but for where it writes."""
    names = [name for name in inspect.unwrap(function).__kwdefaults__ if name not in ("output", "force")]
    return {name: arguments[name] for name in names} | arguments["options"]


def recorded(settings: dict[str, Any]) -> dict[str, Any]:
    """The options that a result keeps: those that JSON can hold, and no data."""
    return {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in settings.items()
        if isinstance(value, str | int | float | os.PathLike | None) or name in ("k", "gain")
    }


def command_line(function: Any, arguments: Sequence[str], options: dict[str, Any]) -> str:
    """The shell command for a call of `function`, with the options that are not at their defaults."""
    words = ["rasteer", function.__name__, *arguments]
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        writable = isinstance(value, str | int | float | os.PathLike | tuple | list)
        if not writable or value == inspect.unwrap(function).__kwdefaults__.get(name, False):
            continue
        if value is True:
            words.append(flag)
        elif isinstance(value, tuple | list) and all(isinstance(item, int | float) for item in value):
            words += [word for item in value for word in (flag, str(item))]
        elif isinstance(value, str | int | float | os.PathLike):
            words += [flag, str(value)]
    return shlex.join(words)
