"""Rules that the user supplies: a regular expression, or a function."""

import importlib
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path

from rasteer.errors import InputError
from rasteer.tasks.rules.base import Rule
from rasteer.tasks.values import brief

_FIRST_LINE = re.compile(r"\s*[^\n]*\n?")


class Pattern(Rule):
    """The pattern is found in the output, with or without the whitespace around that."""

    def __init__(self, pattern: str) -> None:
        self.name = f"regex:{pattern}"
        if not pattern:
            raise InputError(r"The rule regex: needs a pattern, as in regex:^\d+$")
        try:
            self._pattern = re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(f"{brief(pattern)} is not a valid regular expression: {error}.") from error

    def passes(self, prompt: str, output: str) -> bool:
        return bool(self._pattern.search(output) or self._pattern.search(output.strip()))

    def clip(self, prompt: str, output: str) -> str:
        names_newline = "\n" in self._pattern.pattern or r"\n" in self._pattern.pattern
        spans_lines = names_newline or self._pattern.flags & (re.DOTALL | re.MULTILINE)
        line = _FIRST_LINE.match(output)
        return line.group() if line and prompt and not spans_lines else output


class Function(Rule):
    """The user's function of (output) or (prompt, output) returns something true."""

    def __init__(self, function: Callable[..., object], name: str | None = None) -> None:
        own_name = getattr(function, "__qualname__", type(function).__name__)
        self.name = name or f"{getattr(function, '__module__', None) or 'builtins'}:{own_name}"
        self._function = function
        self._takes_prompt = _takes_prompt(function, self.name)

    def passes(self, prompt: str, output: str) -> bool:
        try:
            return bool(self._function(prompt, output) if self._takes_prompt else self._function(output))
        except Exception as error:
            raise InputError(
                f"The rule {self.name} raised {error!r} on the output {brief(output)}. "
                "It must return True or False."
            ) from error


def import_function(spec: str) -> Function:
    """The rule `module:function`. The module may be in the current folder."""
    module_name, _, function_name = spec.rpartition(":")
    folder = str(Path.cwd())
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name.removesuffix(".py"))
    except Exception as error:
        raise InputError(f"The rule {spec} cannot be imported: {type(error).__name__}: {error}.") from error
    finally:
        sys.path.remove(folder)
    function = getattr(module, function_name, None)
    if not callable(function):
        raise InputError(f"The rule {spec} cannot be used: {module_name} has no function {function_name!r}.")
    return Function(function, spec)


def _takes_prompt(function: Callable[..., object], name: str) -> bool:
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-ins have none.
        return False
    takes_one, takes_two = _binds(signature, 1), _binds(signature, 2)
    if not takes_one and not takes_two:
        raise InputError(f"The rule {name} must take (output) or (prompt, output), not {signature}.")
    return takes_two and (not takes_one or next(iter(signature.parameters)) == "prompt")


def _binds(signature: inspect.Signature, count: int) -> bool:
    try:
        signature.bind(*[""] * count)
    except TypeError:
        return False
    return True
