"""What an export returns. No torch."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Verdict:
    """The outcome of reloading an export. `account` says how it was verified, or why it was not."""

    verified: bool
    account: str
    largest_logit_difference: float | None = None
    largest_logit_change: float | None = None


NOT_ASKED = Verdict(False, "verification was turned off.")


@dataclass(frozen=True)
class Written:
    """What a format's `write` reports. `usage` is the code or command that runs the export."""

    description: str
    dtype: str
    usage: str
    verdict: Verdict
    rank: int | None = None


@dataclass(frozen=True)
class ExportResult:
    """An export on disk.

    size: in bytes.
    verification: how the export was verified, or why it was not.
    largest_logit_difference: between the reloaded export and the patched model.
    largest_logit_change: between the patched model and its base, on the same tokens.
    rank: of a LoRA adapter.
    notes: every warning that the export gave.
    """

    format: str
    path: Path
    size: int
    model: str
    patch_id: str
    description: str
    dtype: str
    verified: bool
    verification: str
    largest_logit_difference: float | None
    largest_logit_change: float | None
    usage: str
    rank: int | None = None
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"path": str(self.path)}

    def summary(self) -> str:
        lines = [
            f"Wrote {self.path} ({_readable(self.size)}, {self.dtype}): {self.description}.",
            f"{'Verified' if self.verified else 'Not verified'}: {self.verification}",
            "To use it:",
            *(f"    {line}" for line in self.usage.splitlines()),
        ]
        return "\n".join(lines)


def _readable(size: int) -> str:
    scale, unit = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / scale:.1f} {unit}"
