"""What reading leaves out or has to interpret, counted so that the user hears of each kind once."""

from dataclasses import dataclass, field

from rasteer.errors import InputError

MASKED = "whose text the log has redacted, shortened or replaced"
THUMBS_DOWN = "with a thumbs down"


class SkippedRowError(InputError):
    """A row that cannot be used, among others that may be. The message follows the words "Skipped 3 rows"."""


class IgnoredRowError(SkippedRowError):
    """A row that was never meant to be learnt, such as one that is rated down or records no model's call."""


@dataclass
class Notes:
    """`where` is the row that is being read. No note may quote a row, since model cards show warnings.

    `lost` counts the skipped rows that were meant to be used. `first_error` may quote one, for a refusal.
    """

    where: str = ""
    lost: int = 0
    first_error: str = ""
    _skipped: dict[str, tuple[int, str]] = field(default_factory=dict)
    _remarks: dict[str, tuple[int, str]] = field(default_factory=dict)

    def skip(self, error: InputError) -> None:
        self.lost += not isinstance(error, IgnoredRowError)
        if isinstance(error, SkippedRowError):
            self._count(self._skipped, str(error))
        else:
            self._count(self._skipped, "with an image, a broken call, or no prompt that can be fed")
            self.first_error = self.first_error or f"{self.where}: {error}"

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
