"""What every rule offers."""

from abc import ABC, abstractmethod


class Rule(ABC):
    """Judges outputs. `prompt` is always the raw text that the output continues, or "" for a chat reply."""

    name: str

    @abstractmethod
    def passes(self, prompt: str, output: str) -> bool:
        """Whether all of `output` is good. Clip a free generation first."""

    def mend(self, prompt: str, output: str) -> str | None:
        """A passing output that starts like `output` for as long as it can; None if the rule knows none."""
        return output if self.passes(prompt, output) else None

    def clip(self, prompt: str, output: str) -> str:
        """The start of a free generation that is to be judged, since base models run on."""
        return output
