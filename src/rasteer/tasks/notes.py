"""What reading leaves out or has to interpret, counted so that the user hears of each kind once."""

from dataclasses import dataclass, field

from rasteer.errors import InputError


class UnusableRowError(InputError):
    """A sound row that no text model can be fed, such as one with an image. Traffic skips it."""


class SkippedRowError(InputError):
    """A row with nothing to learn. The message follows the words "Skipped 3 rows"."""


class IgnoredRowError(SkippedRowError):
    """A row that was never meant to be learnt, such as one that is rated down or records no model's call."""


@dataclass
class Notes:
    """`where` is the row that is being read. No note may quote a row, since model cards show warnings."""

    where: str = ""
    _skipped: dict[str, tuple[int, str]] = field(default_factory=dict)
    _remarks: dict[str, tuple[int, str]] = field(default_factory=dict)

    def skip(self, reason: str) -> None:
        self._count(self._skipped, reason)

    def add(self, remark: str) -> None:
        self._count(self._remarks, remark)

    def _count(self, tally: dict[str, tuple[int, str]], text: str) -> None:
        count, first = tally.get(text, (0, self.where))
        tally[text] = count + 1, first

    def warnings(self) -> list[str]:
        skipped = [
            f"Skipped {_rows(n)} {why}, first at {first}." for why, (n, first) in self._skipped.items()
        ]
        remarks = [f"In {_rows(n)}, first at {first}, {text}" for text, (n, first) in self._remarks.items()]
        return skipped + remarks


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count > 1)}"
