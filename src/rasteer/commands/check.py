"""`rasteer check`"""

import os
from collections.abc import Sequence

from rasteer.checks import humaneval
from rasteer.checks.harness import Harness
from rasteer.checks.sandbox import open_sandbox
from rasteer.checks.text import measure_guard, measure_text, read_passages
from rasteer.commands.interface import command
from rasteer.commands.opening import opened
from rasteer.config.commands import CheckConfig
from rasteer.errors import InputError
from rasteer.patches.change import Change
from rasteer.patches.patch import Patch, as_patch
from rasteer.results.check import Check
from rasteer.results.regressions import suites_beside


@command
def check(patch: Patch | str | os.PathLike, config: CheckConfig) -> Check:
    """Run a patch's regression suite, and measure its side effects on text and on benchmarks.

    By default it uses fresh guard text. Generated HumanEval programs run inside bubblewrap. Code runs
    without isolation only with `no_sandbox`: HumanEval's where bubblewrap does not work, and that of
    any lm-eval task.
    """
    names = _names(config.benchmark)
    if humaneval.NAME in names and not config.allow_code_execution:
        raise InputError(
            "HumanEval runs code that the model writes. To allow that, pass --allow-code-execution."
        )
    steering, regressions = as_patch(patch), suites_beside(patch)
    passages = None if config.text is None else read_passages(config.text)
    suites: dict[str, Harness | humaneval.HumanEval] = {
        name: Harness(
            name,
            config.limit,
            config.chat,
            config.max_new_tokens,
            config.allow_code_execution and config.no_sandbox,
            config.seed,
        )
        for name in names
        if name != humaneval.NAME
    }
    if humaneval.NAME in names:
        problems = humaneval.load_problems(config.limit)
        sandbox = open_sandbox(config.time_limit, config.memory_limit, config.no_sandbox)
        suites[humaneval.NAME] = humaneval.HumanEval(problems, sandbox, config.chat, config.max_new_tokens)
    from rasteer.pipeline.regressions import run_suites

    with opened(steering.model["name"] if config.model is None else config.model, config, steering) as runner:
        if config.chat and not runner.encoder.is_chat:
            raise InputError(f"--chat needs a chat template, and {runner.name} has none.")
        steer, fields = steering.change.steer(runner), {}
        if passages is not None:
            source = str(config.text) if isinstance(config.text, str | os.PathLike) else "The text"
            fields = measure_text(runner, passages, source, steer, config.seed)
        elif not names:
            fields = measure_guard(runner, steer, config.seed)
        benchmarks = [suites[name].measure(runner, steer) for name in names]
        scores = run_suites(runner, regressions, Change(), steering.change, held_out=False)[0]
        return Check(runner.name, steering.id, benchmarks=benchmarks, regressions=scores, **fields)


def _names(given: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(humaneval.NAME if name.lower() == humaneval.NAME else name for name in given))
