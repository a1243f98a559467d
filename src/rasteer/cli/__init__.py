"""Arguments in, exit status out. Each command's options and defaults are those of its function."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

import rasteer
from rasteer.cli.options import ARGUMENTS, MODEL_OPTIONS, OPTIONS, OVERRIDES
from rasteer.cli.running import prepare_process, run

COMMANDS = {
    "repair": "Fix a task by rescaling heads and neurons; write a patch, results and a report.",
    "preview": "Show a task's rows exactly as the model is fed and scored; load no weights.",
    "diagnose": "Show which heads and neurons are right on a task, and which outvote them.",
    "evaluate": "Measure accuracy on a task, with or without a patch.",
    "explain": "Show who pushes for the right answer to one prompt, and who for the wrong one.",
    "generate": "Continue a prompt greedily, with or without a patch.",
    "harvest": "Turn prompts and a rule for good outputs into task rows.",
    "compare": "Set rasteer's methods beside LoRA, IA3 and other rivals on one task.",
    "check": "Measure a patch's side effects on text and on benchmarks.",
    "export": "Write a patch as a checkpoint, an adapter or a GGUF file that runs without rasteer.",
}

app = typer.Typer(
    help="Find the attention heads and neurons behind a language model's mistakes, rescale them, "
    "and export the repaired model.",
    epilog="Exit status: 0 done, 2 bad input or usage, 3 no repair found, 1 anything else.",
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


def _parameters(name: str, function: Callable[..., Any]) -> list[inspect.Parameter]:
    defaults: dict[str, Any] = {}
    for own in inspect.signature(function).parameters.values():
        if own.kind is own.VAR_KEYWORD:
            defaults |= MODEL_OPTIONS
        elif own.name != "tokenizer":
            defaults[own.name] = None if own.default == () else own.default
    if name == "harvest":
        defaults["output"] = inspect.Parameter.empty
    parameters = []
    for key, default in (defaults | {"json": False}).items():
        table = ARGUMENTS if key in ARGUMENTS and default is inspect.Parameter.empty else OPTIONS
        annotation = OVERRIDES.get((name, key)) or table[key]
        parameters.append(
            inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        )
    return parameters


def _register(name: str) -> None:
    function = getattr(rasteer, name)

    def command(json: bool, **arguments: Any) -> None:
        given = {key: value for key, value in arguments.items() if value is not None}
        raise typer.Exit(run(function, given, json))

    parameters = _parameters(name, function)
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(name, help=COMMANDS[name], short_help=COMMANDS[name])(command)


for _name in COMMANDS:
    _register(_name)


def main() -> None:
    prepare_process()
    app(prog_name="rasteer")
