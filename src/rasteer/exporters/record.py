"""The record that an exported folder carries: the patch itself, and a section of the model card."""

import re
from dataclasses import replace
from pathlib import Path
from typing import cast

from rasteer.patches.patch import Details, Patch, as_object
from rasteer.storage import JsonObject, write_files
from rasteer.tasks.warnings import without_quotes

# Any other field of a repair's patch stays out of exports until it is known to hold no rows.
_SETTINGS = ("bos", "template", "method", "components", "match", "seed", "max_kl")
_PLAIN_DETAILS = (*_SETTINGS, "repairs", "versions", "ship")
_FIGURES = ("split", "kl")


def publishable(patch: Patch) -> Patch:
    """The patch without its task's folder, prompts or replies. What a user typed into one by hand stays."""
    task = as_object(patch.details.get("task"))
    if not isinstance(task.get("name"), str):
        return patch
    details = _without_rows(patch) if "hash" in task else patch.details
    named = task | {"name": Path(task["name"]).name}
    return replace(patch, details=cast(Details, {**details, "task": named}))


def _without_rows(patch: Patch) -> JsonObject:
    """Groups get numbers, since by default each is named after its rows' answer."""
    details: JsonObject = dict(patch.details)
    effect = as_object(details.get("effect"))
    sides = {side: as_object(effect[side]) for side in ("before", "after") if side in effect}
    names = dict.fromkeys(name for scores in sides.values() for name in as_object(scores.get("groups")))
    numbered = {name: f"group {number}" for number, name in enumerate(names, 1)}

    def scrubbed(sentence: str) -> str:
        if numbered:
            longest_first = "|".join(map(re.escape, sorted(numbered, key=len, reverse=True)))
            sentence = re.sub(rf"group ({longest_first})(?!\w)", lambda match: numbered[match[1]], sentence)
        return without_quotes(sentence)

    kept = {key: details[key] for key in _PLAIN_DETAILS if key in details}
    kept["warnings"] = [scrubbed(warning) for warning in patch.warnings]
    if "reasons" in details:
        kept["reasons"] = [
            {key: scrubbed(value) for key, value in reason.items() if isinstance(value, str)}
            for reason in patch.reasons
        ]
    kept["effect"] = {key: effect[key] for key in _FIGURES if key in effect}
    for side, scores in sides.items():
        groups = {numbered[name]: share for name, share in as_object(scores.get("groups")).items()}
        kept["effect"][side] = {"accuracy": scores.get("accuracy"), "groups": groups}
    return kept


def save_patch(folder: Path, patch: Patch) -> str:
    """Returns the name of the patch file."""
    stem = f"rasteer-patch-{patch.id[:8]}"
    # Not *.safetensors, since vLLM loads every such file as the model's weights.
    tensors = f"{stem}.tensors"
    files: dict[str, str | bytes] = {f"{stem}.json": patch.to_json(tensors)}
    write_files(folder, files | ({tensors: patch.update.to_bytes()} if patch.update else {}))
    return f"{stem}.json"


def extend_card(folder: Path, section: str) -> None:
    # In bytes, so that a card in any encoding is kept as it is.
    with (folder / "README.md").open("ab") as card:
        card.write((b"\n" if card.tell() else b"") + section.encode())
