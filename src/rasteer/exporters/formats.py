"""The export formats. No torch.

A format is a line of FORMATS, and the function that it names, by default `write(plan, draft) -> Written`,
which makes a folder or a GGUF file at the path `draft`. Its module may also have `write_beside(plan)`, for
files that go next to the finished export.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    """`needs_llama_cpp` does not hold for an export from a GGUF file."""

    module: str
    function: str = "write"
    is_gguf: bool = False
    holds_updates: bool = True
    needs_llama_cpp: bool = False


FORMATS = {
    "checkpoint": Format("checkpoint"),
    "ia3": Format("adapters", "write_ia3", holds_updates=False),
    "lora": Format("adapters", "write_lora"),
    "gguf": Format("gguf.model", is_gguf=True, needs_llama_cpp=True),
    "gguf-lora": Format("gguf.lora", is_gguf=True),
}
