"""A command's parameters at the command line: arguments from this file, and options from its config."""

import inspect
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from typer import Argument, Option

from rasteer.cli.headings import headings_of
from rasteer.config.base import Config, Flag, flag_of
from rasteer.config.shared import RULES
from rasteer.exporters.formats import FORMATS
from rasteer.tasks import BUILT_IN

_ARGUMENTS = {
    "model": Argument(
        metavar="MODEL",
        help="A hub id, a model or adapter folder, or a GGUF file; for evaluate, also a server's URL.",
    ),
    "source": Argument(metavar="MODEL|FIX", help="A model, with a LOG; or the folder of a repair."),
    "log": Argument(metavar="[LOG]", help="The model's usual prompts. They need no answers."),
    "task": Argument(metavar="TASK", help=f"A file of rows, or a built-in: {', '.join(BUILT_IN)}."),
    "prompt": Argument(metavar="PROMPT", help="Text, or with --row a file of rows."),
    "prompts": Argument(
        metavar="PROMPTS", help="A file of prompts: rows without answers, or one prompt a line."
    ),
    "patch": Argument(metavar="PATCH", help="A patch.json, or the folder that holds it."),
    "answer": Option(
        metavar="TEXT", help="The right continuation, if the row has none. A leading space is part of it."
    ),
    "validate": Option(metavar="RULE", help=f"What a good output is: {RULES}. Repeat it for more."),
    "format": Option(metavar="NAME", help=f"What to write: {', '.join(FORMATS)}."),
    "output": Option("--output", "-o", metavar="PATH", help="The folder or file to write."),
}
# Given twice, such an option would silently lose a file. So it is read as a list, and then refused.
_FILES = ("PATCH", "FILE")


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    config: type[Config] = vars(function)["config"]
    fields = config.model_fields
    repeated: dict[str, Any] = {"validate": list[str]}
    parameters = [
        _parameter(name, Annotated[repeated.get(name, str), _ARGUMENTS[name]], argument.default)
        for name, argument in inspect.signature(function).parameters.items()
        if name not in fields
    ]
    headings = headings_of(config)
    for name, flag in config.flags().items():
        if not flag.shown:
            continue
        field = fields[name]
        default = None if field.default == () else field.default
        # A function may return its rows instead, but the command has only the file to put them in.
        if (function.__name__, name) == ("harvest", "output"):
            default = inspect.Parameter.empty
        names = flag.names or (flag_of(name),)
        option = Option(*names, help=field.description, metavar=flag.metavar, rich_help_panel=headings[name])
        parameters.append(_parameter(name, Annotated[_typed_as(field.annotation, flag), option], default))
    as_json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
    return [*parameters, _parameter("json", as_json, False)]


def single_files(function: Callable[..., Any]) -> list[str]:
    """The options that take one file."""
    return [name for name, flag in vars(function)["config"].flags().items() if flag.metavar in _FILES]


def _parameter(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _typed_as(annotation: Any, flag: Flag) -> Any:
    """The type that typer should parse. The config then checks the value."""
    kind = _bare(annotation)
    if get_origin(kind) is tuple or flag.metavar in _FILES:
        return list[str if flag.metavar else _bare(get_args(kind)[0])] | None  # type: ignore[misc]
    return (str if flag.metavar else kind) | None


def _bare(annotation: Any) -> Any:
    """Without None, and without constraints."""
    if get_origin(annotation) in (Union, UnionType, Annotated):
        return _bare(next(part for part in get_args(annotation) if part is not NoneType))
    return annotation
