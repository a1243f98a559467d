"""Arguments in, exit status out. Each command's options and defaults are those of its function."""

import inspect
from typing import Annotated, Any

import typer

import rasteer
from rasteer.cli.headings import CommandWithHeadings
from rasteer.cli.options import parameters_of
from rasteer.cli.running import prepare_process, run

COMMANDS = (
    "review",
    "repair",
    "preview",
    "diagnose",
    "evaluate",
    "explain",
    "generate",
    "harvest",
    "compare",
    "check",
    "export",
)

app = typer.Typer(
    help="Find why a language model fails, make the smallest change that fixes it, and export the result.",
    epilog="Exit status: 0 done, 2 bad input or usage, 3 no repair found, 4 a regression, 1 anything else.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rasteer {rasteer.__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def _register(name: str) -> None:
    function = getattr(rasteer, name)

    def command(json: bool, **arguments: Any) -> None:
        given = {key: value for key, value in arguments.items() if value is not None}
        raise typer.Exit(run(function, given, json))

    parameters = parameters_of(function)
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    summary = function.__doc__.partition("\n")[0]
    app.command(name, cls=CommandWithHeadings, help=summary, short_help=summary)(command)


for _name in COMMANDS:
    _register(_name)


def main() -> None:
    prepare_process()
    app(prog_name="rasteer")
