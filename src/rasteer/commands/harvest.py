"""`rasteer harvest`"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from rasteer import workers
from rasteer.commands.generate import as_prompt
from rasteer.commands.opening import ModelOptions, check_range, opened, plain_numbers
from rasteer.errors import InputError, log
from rasteer.results.harvest import Harvest
from rasteer.storage import write_text
from rasteer.tasks import Prompt, Rule, load_prompts, load_rule


@plain_numbers
def harvest(
    model: Any,
    prompts: Any,
    validate: str | Rule | Callable[..., object],
    *,
    output: str | os.PathLike | None = None,
    force: bool = False,
    chat: bool = False,
    system: str | None = None,
    column: Mapping[str, str] | Sequence[str] | None = None,
    max_new_tokens: int = 48,
    samples: int = 8,
    temperature: float = 0.8,
    seed: int = 0,
    **options: Unpack[ModelOptions],
) -> Harvest:
    """Generate from each prompt, judge the outputs by the rule `validate`, and make task rows of them.

    `prompts` is a file, a list of strings, or anything that can be a task. Where the rule cannot mend a
    failing output, up to `samples` others are drawn at `temperature`. `output` gets the rows as JSONL.
    """
    for name, value, low in (
        ("max_new_tokens", max_new_tokens, 1),
        ("samples", samples, 0),
        ("seed", seed, 0),
    ):
        check_range(name, value, low)
    check_range("temperature", temperature, 0.01)
    file = None if output is None else Path(output).expanduser()
    if file:
        _check_free(file, prompts, force)
    rule = load_rule(validate)
    asked = _distinct(load_prompts(prompts, column), chat, system)
    from rasteer.harvesting.harvester import gather
    from rasteer.harvesting.writing import Writer

    with opened(model, options) as runner:
        result = Harvest(**gather(Writer(runner, rule, max_new_tokens, seed), asked, samples, temperature))
    _advise(result)
    if file is None or not result.rows:
        return result
    if workers.is_first():
        _check_free(file, prompts, force)
        write_text(file, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in result.rows))
    return replace(result, output=file)


def _check_free(file: Path, prompts: Any, force: bool) -> None:
    source = Path(prompts).expanduser() if isinstance(prompts, str | os.PathLike) else None
    if source and source.exists() and file.exists() and file.samefile(source):
        raise InputError(f"{file} is the file of prompts. Write the rows to another file.")
    if file.exists() and not file.is_file():
        raise InputError(f"{file} is a folder or a device. Name a file for the rows, such as rows.jsonl.")
    if file.exists() and not force:
        raise InputError(f"{file} already exists. Choose another file, or pass --force.")
    nearest = next(folder for folder in file.absolute().parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write {file}: {nearest} is not a writable folder.")


def _distinct(read: list[tuple[Prompt, str]], chat: bool, system: str | None) -> list[tuple[Prompt, str]]:
    """Each distinct prompt once, since a second copy would get the same output."""
    distinct: dict[str, tuple[Prompt, str]] = {}
    for prompt, where in read:
        asked = (
            _with_system(prompt, system, where) if prompt.messages else as_prompt(prompt.text, chat, system)
        )
        distinct.setdefault(asked.key, (asked, where))
    repeats = len(read) - len(distinct)
    log.info(
        "Read %s prompts%s.", f"{len(distinct):,}", f", and skipped {repeats:,} repeats" if repeats else ""
    )
    return list(distinct.values())


def _with_system(prompt: Prompt, system: str | None, where: str) -> Prompt:
    if not system:
        return prompt
    if prompt.messages[0]["role"] in ("system", "developer"):
        raise InputError(f"{where} has a system turn of its own, so --system cannot add one.")
    return replace(prompt, messages=({"role": "system", "content": system}, *prompt.messages))


def _advise(result: Harvest) -> None:
    if not result.failing:
        log.warning("Every output passes the rule, so there is nothing to repair. Try harder prompts.")
    if result.cut_off:
        log.warning("%d outputs were right until they were cut off. Raise --max-new-tokens.", result.cut_off)
    if result.unsolved - result.cut_off > result.failing / 2:
        log.warning(
            "No passing output was found for most failing prompts. Check the rule, "
            "or raise --samples, --temperature or --max-new-tokens."
        )
    if not result.rows:
        log.warning("There are no rows, so no file is written.")
