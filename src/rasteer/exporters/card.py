"""The record that an export carries: a model card section, and the patch itself."""

from pathlib import Path
from typing import Any

from rasteer.patches.patch import Patch


def write_record(folder: Path, patch: Patch, opening: str) -> None:
    """Save the patch in `folder`, and describe it at the end of the README there."""
    name = f"rasteer-patch-{patch.id[:8]}.json"
    patch.save(folder / name)
    card = folder / "README.md"
    section = "\n\n".join(["## Repaired with rasteer", f"{opening} {_gains(patch, name)}", *_effect(patch)])
    # In bytes, so that a card in any encoding is kept as it is.
    earlier = card.read_bytes() + b"\n" if card.exists() else b""
    card.write_bytes(earlier + section.encode(errors="replace") + b"\n")


def _gains(patch: Patch, name: str) -> str:
    return (
        f"The patch rescales {len(patch.heads):,} attention heads and {len(patch.neurons):,} MLP neurons; "
        f"[{name}]({name}) lists the gains."
    )


def _effect(patch: Patch) -> list[str]:
    """Paragraphs on what was measured. A patch typed by hand may hold anything in these fields."""
    effect = _object(patch.details.get("effect"))
    before, after = _object(effect.get("before")), _object(effect.get("after"))
    groups_before, groups_after = _object(before.get("groups")), _object(after.get("groups"))
    rows = [("**all rows**", before.get("accuracy"), after.get("accuracy"))]
    if len(groups_before) > 1:
        rows += [(_inline(name), share, groups_after.get(name)) for name, share in groups_before.items()]
    table = [f"| {name} | {old:.1%} | {new:.1%} |" for name, old, new in rows if _are_numbers(old, new)]
    if not table:
        return ["The patch records no measured effect."]
    paragraphs = [
        _method(patch, effect),
        "\n".join(["| group | before | after |", "|---|---:|---:|", *table]),
    ]
    if _are_numbers(effect.get("kl")):
        paragraphs.append(f"On held-out text, KL(base || patched) is {effect['kl']:.4f} nats per token.")
    if patch.bos:
        paragraphs.append("These figures are for prompts that start with a BOS token; add one when serving.")
    return paragraphs


def _method(patch: Patch, effect: dict[str, Any]) -> str:
    task = _object(patch.details.get("task")).get("name")
    facts = {
        # A task's folder is the user's own business.
        "task": Path(task).name if isinstance(task, str) else None,
        "split": effect.get("split"),
        "method": patch.details.get("method"),
        "match": patch.details.get("match"),
    }
    known = ", ".join(f"{key} `{_inline(value)}`" for key, value in facts.items() if isinstance(value, str))
    return f"Accuracy as measured when the patch was made{f' ({known})' if known else ''}:"


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(value, int | float) and abs(value) < 1e6 for value in values)


def _inline(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|").replace("<", "&lt;")
