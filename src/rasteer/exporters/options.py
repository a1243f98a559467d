"""What an export format is asked, and what it reports. No torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rasteer.exporters.llama_cpp import LlamaCpp

DTYPES = ("float32", "bfloat16", "float16", "fp32", "bf16", "fp16")


@dataclass(frozen=True)
class Options:
    """`output` is where the export will lie once it is whole; `llama_cpp` is set if it is to be run."""

    output: Path
    dtype: str | None
    gguf_type: str | None
    llama_cpp: LlamaCpp | None
    trust_remote_code: bool
    device: str | None


@dataclass(frozen=True)
class Verification:
    """The outcome of reloading an export. `account` says how it was verified, or why it was not.

    `is_approximate` says that rounding leaves the export a noticeable part of the patch's effect away.
    """

    verified: bool
    account: str
    largest_logit_difference: float | None = None
    largest_logit_change: float | None = None
    is_approximate: bool = False


@dataclass(frozen=True)
class Written:
    """`usage` is the code or command that runs the export, and `cautions` say how a server would differ.

    `needs_patch` is false if the export holds the patch's very tensors, so that a copy would only double it.
    `verify` reloads the draft, and `write_beside` puts further files next to the finished export.
    """

    description: str
    dtype: str
    usage: str
    verify: Callable[[], Verification]
    rank: int | None = None
    cautions: tuple[str, ...] = ()
    needs_patch: bool = True
    write_beside: Callable[[], None] | None = None
