"""From the name of a rule to the rule."""

from collections.abc import Callable

from rasteer.errors import InputError
from rasteer.tasks.rules.base import Rule
from rasteer.tasks.rules.custom import Function, Pattern, import_function
from rasteer.tasks.rules.syntax import Brackets, Json, Python
from rasteer.tasks.values import brief

_NAMED: dict[str, Rule] = {rule.name: rule for rule in (Brackets(), Json(), Python())}


def load_rule(spec: str | Rule | Callable[..., object]) -> Rule:
    """`brackets`, `json`, `python`, `regex:PATTERN`, `module:function`, or a function itself."""
    if isinstance(spec, Rule):
        return spec
    if callable(spec):
        return Function(spec)
    if isinstance(spec, str):
        if spec.lower() in _NAMED:
            return _NAMED[spec.lower()]
        if spec.startswith("regex:"):
            return Pattern(spec.removeprefix("regex:"))
        if ":" in spec:
            return import_function(spec)
    raise InputError(
        f"{brief(spec)} is not a rule. Use {', '.join(_NAMED)}, regex:PATTERN or module:function."
    )
