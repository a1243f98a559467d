"""`rasteer check`"""

import os
from collections.abc import Sequence
from typing import Any, Unpack

from rasteer.checks import humaneval
from rasteer.checks.harness import Harness
from rasteer.checks.sandbox import open_sandbox
from rasteer.checks.text import measure_guard, measure_text, read_passages
from rasteer.commands.opening import ModelOptions, check_range, opened, plain_numbers
from rasteer.errors import InputError
from rasteer.patches.patch import Patch, as_patch
from rasteer.results.check import Check


@plain_numbers
def check(
    patch: Patch | str | os.PathLike,
    *,
    model: Any = None,
    text: Any = None,
    benchmark: str | Sequence[str] = (),
    limit: int | None = None,
    allow_code_execution: bool = False,
    no_sandbox: bool = False,
    max_new_tokens: int | None = None,
    chat: bool = False,
    time_limit: float = 10.0,
    memory_limit: int = 2048,
    seed: int = 0,
    **options: Unpack[ModelOptions],
) -> Check:
    """Measure a patch's side effects, base beside patched. By default, on fresh guard text.

    `text` is a file or a list of passages. A `benchmark` is "humaneval", or an lm-eval task's name or
    file, and `limit` takes the first so many items of each task. Each generated HumanEval program gets
    `time_limit` seconds and `memory_limit` megabytes, inside bubblewrap. Code runs without isolation only
    with `no_sandbox`: HumanEval's where bubblewrap does not work, and that of any lm-eval task.
    """
    names = _names(benchmark)
    _check_numbers(limit, max_new_tokens, time_limit, memory_limit, seed)
    if not names and (limit or max_new_tokens or chat):
        raise InputError("--limit, --max-new-tokens and --chat apply only to a --benchmark.")
    if humaneval.NAME in names and not allow_code_execution:
        raise InputError(
            "HumanEval runs code that the model writes. To allow that, pass --allow-code-execution."
        )
    steering = as_patch(patch)
    passages = None if text is None else read_passages(text)
    suites: dict[str, Harness | humaneval.HumanEval] = {
        name: Harness(name, limit, chat, max_new_tokens, allow_code_execution and no_sandbox, seed)
        for name in names
        if name != humaneval.NAME
    }
    if humaneval.NAME in names:
        problems = humaneval.load_problems(limit)
        sandbox = open_sandbox(time_limit, memory_limit, no_sandbox)
        suites[humaneval.NAME] = humaneval.HumanEval(problems, sandbox, chat, max_new_tokens)
    with opened(steering.model["name"] if model is None else model, options, steering) as runner:
        if chat and not runner.encoder.is_chat:
            raise InputError(f"--chat needs a chat template, and {runner.name} has none.")
        steer, fields = steering.change.steer(runner), {}
        if passages is not None:
            source = str(text) if isinstance(text, str | os.PathLike) else "The text"
            fields = measure_text(runner, passages, source, steer, seed)
        elif not names:
            fields = measure_guard(runner, steer, seed)
        benchmarks = [suites[name].measure(runner, steer) for name in names]
        return Check(runner.name, steering.id, benchmarks=benchmarks, **fields)


def _names(benchmark: str | Sequence[str]) -> list[str]:
    given = map(str, [benchmark] if isinstance(benchmark, str | os.PathLike) else benchmark)
    return list(dict.fromkeys(humaneval.NAME if name.lower() == humaneval.NAME else name for name in given))


def _check_numbers(
    limit: int | None, max_new_tokens: int | None, time_limit: float, memory_limit: int, seed: int
) -> None:
    for name, value in (("limit", limit), ("max_new_tokens", max_new_tokens)):
        if value is not None:
            check_range(name, value, 1)
    check_range("time_limit", time_limit, 0.01, 86_400)
    check_range("memory_limit", memory_limit, 64, 999_999)
    check_range("seed", seed, 0)
