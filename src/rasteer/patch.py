"""A patch: gains for some heads and neurons of one model, and its file format."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from rasteer.errors import InputError, log
from rasteer.model.shape import Shape, parse_name
from rasteer.storage import digest, parse_json, write_text
from rasteer.tasks import read_text

if TYPE_CHECKING:
    from rasteer.model.runner import Runner

FORMAT = 1
# An exported checkpoint lists the ids of the patches folded into it under this key of its config.
FOLDED_KEY = "rasteer_patches"
_LARGEST_GAIN = 1e4

_in_force: "WeakKeyDictionary[Any, list[str]]" = WeakKeyDictionary()


@dataclass(frozen=True)
class Patch:
    """Gains by component name. `model` says which model they are for; `details` holds every other field."""

    model: dict[str, Any]
    heads: dict[str, float] = field(default_factory=dict)
    neurons: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def gains(self) -> dict[str, float]:
        return self.heads | self.neurons

    @property
    def bos(self) -> bool:
        """Whether the patch was made with a forced BOS token."""
        return self.details.get("bos") is True

    @property
    def id(self) -> str:
        """Equal for equal gains."""
        return digest({name: float(gain) for name, gain in self.gains.items() if gain != 1})

    def __repr__(self) -> str:
        return f"<Patch for {self.model['name']}: {len(self.heads)} heads, {len(self.neurons)} neurons>"

    @classmethod
    def load(cls, path: str | os.PathLike) -> "Patch":
        """Read a patch file, or the patch.json in a result folder."""
        file = Path(path) / "patch.json" if Path(path).is_dir() else Path(path)
        return cls.from_dict(parse_json(read_text(file), str(file)), str(file))

    @classmethod
    def from_dict(cls, fields: Any, where: str = "The patch") -> "Patch":
        if not isinstance(fields, dict) or "format" not in fields:
            raise InputError(f'{where} is not a patch: it needs a JSON object with "format": {FORMAT}.')
        if isinstance(fields["format"], bool) or fields["format"] != FORMAT:
            raise InputError(
                f"{where} has format {fields['format']!r}, and this rasteer reads the number {FORMAT}. "
                "If a later rasteer wrote it, upgrade."
            )
        if "heads" not in fields and "neurons" not in fields:
            hint = " It looks like results: use the patch.json beside it." if "kind" in fields else ""
            raise InputError(f'{where} has neither "heads" nor "neurons".{hint}')
        details = {key: value for key, value in fields.items() if key not in _OWN_FIELDS}
        for key, value in details.items():
            names = list(value) if isinstance(value, dict) else [key]
            if any(isinstance(name, str) and parse_name(name) for name in names):
                raise InputError(
                    f'{where}: the gains in "{key}" belong under a key spelt "heads" or "neurons".'
                )
        gains = (_read_gains(fields.get(kind, {}), kind, where) for kind in ("heads", "neurons"))
        return cls(_read_model(fields.get("model"), where), *gains, details)  # type: ignore[call-arg]

    def to_dict(self) -> dict[str, Any]:
        gains = {"heads": self.heads, "neurons": self.neurons}
        return {"format": FORMAT, "model": self.model, **self.details, **gains}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=1) + "\n"

    def save(self, path: str | os.PathLike) -> None:
        write_text(Path(path), self.to_json())

    @contextmanager
    def applied(self, model: Any) -> Iterator[Any]:
        """Steer a loaded model inside the block. Its weights are never touched."""
        from rasteer.model.anatomy import sites_of, traced_layout
        from rasteer.model.gains import scaled, to_vector

        layout = traced_layout(model)[1]
        self._check(model, layout.shape, [call.module for call in layout.layers])
        held = _in_force.setdefault(layout.trunk, [])
        if self.id in held:
            raise InputError("This patch is already applied to the model; twice would square its gains.")
        held.append(self.id)
        try:
            with scaled(sites_of(layout), to_vector(layout.shape, self.gains)):
                yield model
        finally:
            held.remove(self.id)

    def _check(self, model: Any, shape: Shape, layers: list[Any]) -> None:
        from rasteer.model.identity import fingerprint, fingerprints_match

        check_fits(self, shape, getattr(model.config, FOLDED_KEY, None) or [])
        recorded = self.model.get("fingerprint")
        if recorded and not fingerprints_match(recorded, fingerprint(model.get_input_embeddings(), layers)):
            log.warning(
                "This model's weights differ from those of %s, which the patch was made for. "
                "Measure the patch again with `rasteer evaluate`.",
                self.model["name"],
            )


_OWN_FIELDS = ("format", "model", "heads", "neurons")


def check_fits(patch: Patch, shape: Shape, folded: list[str]) -> None:
    """Refuse a model of another shape, or one with this patch among the ids `folded` into its weights."""
    recorded = patch.model.get("shape")
    actual = shape.to_dict()
    if recorded and any(actual[key] != value for key, value in recorded.items() if key in actual):
        raise InputError(
            f"The patch is for {patch.model['name']}, whose shape is {_describe(recorded)}; "
            f"this model's shape is {_describe(actual)}."
        )
    for name in patch.gains:
        try:
            shape.position(name)
        except InputError as error:
            raise InputError(f"The patch does not fit this model's shape. {error}") from error
    if patch.id in folded:
        raise InputError("This model already holds this patch in its weights; twice would square its gains.")


def new_patch(runner: "Runner", gains: Mapping[str, float], details: dict[str, Any]) -> Patch:
    from rasteer.model.identity import fingerprint

    model = {
        "name": runner.name,
        "revision": runner.revision,
        "shape": runner.shape.to_dict(),
        "fingerprint": fingerprint(runner.model.get_input_embeddings(), runner.anatomy.layers),
    }
    ordered = {name: gains[name] for name in sorted(gains, key=runner.shape.position)}
    heads = {name: gain for name, gain in ordered.items() if "H" in name}
    neurons = {name: gain for name, gain in ordered.items() if "N" in name}
    return Patch(model, heads, neurons, {"bos": runner.encoder.bos, **details})


def as_patch(patch: "Patch | str | os.PathLike") -> Patch:
    return patch if isinstance(patch, Patch) else Patch.load(patch)


def _describe(shape: dict[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in shape.items())


def _read_model(model: Any, where: str) -> dict[str, Any]:
    if not isinstance(model, dict) or not isinstance(model.get("name"), str) or not model["name"]:
        raise InputError(f'{where} needs "model": {{"name": "a hub id or folder"}}.')
    for key, kind in (("revision", str), ("fingerprint", str), ("shape", dict)):
        if model.get(key) is not None and not isinstance(model[key], kind):
            raise InputError(f"{where}: model.{key} must be {'an object' if kind is dict else 'text'}.")
    return model


def _read_gains(gains: Any, kind: str, where: str) -> dict[str, float]:
    example = "L9H10" if kind == "heads" else "L10N1403"
    if not isinstance(gains, dict):
        raise InputError(f'{where}: "{kind}" must map names to gains, as in {{"{example}": 2.0}}.')
    for name, gain in gains.items():
        parsed = parse_name(name) if isinstance(name, str) else None
        if parsed is None or parsed[0] != kind:
            raise InputError(f'{where}: {name!r} under "{kind}" is not a name like {example}.')
        if type(gain) not in (int, float) or abs(gain) > _LARGEST_GAIN or math.isnan(gain):
            raise InputError(
                f"{where}: the gain of {name} must be a number within ±{_LARGEST_GAIN:,.0f}, "
                f"not {gain!r:.40}."
            )
    return {name: float(gain) for name, gain in gains.items()}
