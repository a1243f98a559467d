"""The record that an exported folder carries: the patch itself, and a section of the model card."""

from dataclasses import replace
from pathlib import Path

from rasteer.patches.patch import Patch
from rasteer.storage import write_files


def save_patch(folder: Path, patch: Patch) -> str:
    """Returns the name of the patch file."""
    task = patch.details.get("task")
    if isinstance(task, dict) and isinstance(task.get("name"), str):
        # Exports get published, and a task's folder is the user's own business.
        patch = replace(patch, details=patch.details | {"task": task | {"name": Path(task["name"]).name}})
    stem = f"rasteer-patch-{patch.id[:8]}"
    # Not *.safetensors, since vLLM loads every such file as the model's weights.
    tensors = f"{stem}.tensors"
    files: dict[str, str | bytes] = {f"{stem}.json": patch.to_json(tensors)}
    write_files(folder, files | ({tensors: patch.update.to_bytes()} if patch.update else {}))
    return f"{stem}.json"


def extend_card(folder: Path, section: str) -> None:
    card = folder / "README.md"
    # In bytes, so that a card in any encoding is kept as it is.
    earlier = card.read_bytes() + b"\n" if card.exists() else b""
    card.write_bytes(earlier + section.encode())
