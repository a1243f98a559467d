"""The export formats. No torch.

Each names a function `write(plan, draft) -> Written`, which makes a folder or a GGUF file at `draft`.
"""

FORMATS = {
    "checkpoint": "rasteer.exporters.checkpoint:write",
    "ia3": "rasteer.exporters.adapters:write_ia3",
    "lora": "rasteer.exporters.adapters:write_lora",
    "gguf": "rasteer.exporters.gguf.model:write",
    "gguf-lora": "rasteer.exporters.gguf.lora:write",
}
GGUF_FORMATS = ("gguf", "gguf-lora")
