"""What every rule offers, and how rules are negated and combined."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from rasteer.errors import InputError
from rasteer.tasks.rows import Message, Row

# Reads a chat reply's text as a turn, given the prompt's tools.
Parse = Callable[[str, Sequence[Message]], Message]


class RuleError(InputError):
    """A rule gave no verdict on an output. That is never a wrong reply."""


class RuleTimeoutError(RuleError):
    pass


class Rule(ABC):
    """Judges outputs. `prompt` is always the raw text that the output continues, or "" for a chat reply."""

    name: str
    # The JSON Schema that outputs must fit, if the rule has one.
    schema: dict[str, Any] | None = None

    @abstractmethod
    def passes(self, prompt: str, output: str) -> bool:
        """Whether all of `output` is good. Clip a free generation first."""

    def clip(self, prompt: str, output: str) -> str:
        """The start of a free generation that is to be judged, since base models run on."""
        return output

    def for_row(self, row: Row, parse: Parse | None = None) -> "Rule":
        """This rule with the row's columns and place at hand. It keeps an earlier `parse`."""
        return self

    def warnings(self) -> list[str]:
        """Signs, in the replies that it has judged so far, that the rule does not mean what it seems to."""
        return []

    @property
    def parts(self) -> tuple["Rule", ...]:
        """The rules that must all pass."""
        return (self,)

    @property
    def specs(self) -> tuple[str, ...]:
        """Strings that name this rule in a stored suite. They hold a schema itself, not its file's name."""
        return (self.name,)

    def __repr__(self) -> str:
        return f"Rule{self.specs}"


class Not(Rule):
    def __init__(self, rule: Rule) -> None:
        self.name, self._rule = f"not-{rule.name}", rule

    def passes(self, prompt: str, output: str) -> bool:
        return not self._rule.passes(prompt, output)

    def clip(self, prompt: str, output: str) -> str:
        return self._rule.clip(prompt, output)

    def for_row(self, row: Row, parse: Parse | None = None) -> Rule:
        return Not(self._rule.for_row(row, parse))

    @property
    def specs(self) -> tuple[str, ...]:
        return tuple(f"not-{spec}" for spec in self._rule.specs)


class AllOf(Rule):
    """Rules are tried in order, so a later one may presume that the earlier ones passed."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._parts = tuple(part for rule in rules for part in rule.parts)
        self.name = " and ".join(part.name for part in self._parts)
        self.schema = next((part.schema for part in self._parts if part.schema), None)

    def passes(self, prompt: str, output: str) -> bool:
        return all(part.passes(prompt, output) for part in self._parts)

    def clip(self, prompt: str, output: str) -> str:
        return min((part.clip(prompt, output) for part in self._parts), key=len)

    def for_row(self, row: Row, parse: Parse | None = None) -> Rule:
        return AllOf([part.for_row(row, parse) for part in self._parts])

    def warnings(self) -> list[str]:
        return [warning for part in self._parts for warning in part.warnings()]

    @property
    def parts(self) -> tuple[Rule, ...]:
        return self._parts

    @property
    def specs(self) -> tuple[str, ...]:
        return tuple(spec for part in self._parts for spec in part.specs)


def all_of(rules: Sequence[Rule]) -> Rule:
    return rules[0] if len(rules) == 1 else AllOf(rules)
