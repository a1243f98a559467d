"""Component names, and their places in one flat vector: all heads first, then all neurons. No torch."""

import re
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from rasteer.errors import InputError

_NAME = re.compile(r"L(0|[1-9][0-9]{0,8})([HN])(0|[1-9][0-9]{0,8})")
_SITE = re.compile(r"L(0|[1-9][0-9]{0,8})\.(attention|mlp)")


def parse_name(name: str) -> tuple[str, int, int] | None:
    """("heads" or "neurons", layer, index) for a name like L9H10 or L10N1403."""
    match = _NAME.fullmatch(name)
    if not match:
        return None
    return "heads" if match[2] == "H" else "neurons", int(match[1]), int(match[3])


def site_name(kind: str, layer: int) -> str:
    """The name of the projection that follows a layer's "heads" or "neurons"."""
    return f"L{layer}.{'attention' if kind == 'heads' else 'mlp'}"


def is_site_name(name: str) -> bool:
    return bool(_SITE.fullmatch(name))


@dataclass(frozen=True)
class Shape:
    """How many heads and neurons each layer offers: 0 where it has none that can be scaled."""

    hidden: int
    heads: tuple[int, ...]
    neurons: tuple[int, ...]

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(self.heads + self.neurons)]

    @property
    def layers(self) -> int:
        return len(self.heads)

    @property
    def size(self) -> int:
        return self._starts[-1]

    def span(self, components: str) -> slice:
        """Where "heads", "neurons", "both" or "none" lie in the flat vector."""
        if components == "none":
            return slice(0, 0)
        border = self._starts[self.layers]
        return slice(border if components == "neurons" else 0, border if components == "heads" else self.size)

    def place(self, kind: str, layer: int) -> slice:
        block = layer + (self.layers if kind == "neurons" else 0)
        return slice(self._starts[block], self._starts[block + 1])

    def name(self, position: int) -> str:
        block = bisect_right(self._starts, position) - 1
        return f"L{block % self.layers}{'H' if block < self.layers else 'N'}{position - self._starts[block]}"

    def position(self, name: str) -> int:
        parsed = parse_name(name)
        if parsed is None:
            raise InputError(f"{name!r} is not a component name like L9H10 or L10N1403.")
        kind, layer, index = parsed
        if layer >= self.layers:
            raise InputError(f"There is no {name}: the model has {self.layers} layers, counted from 0.")
        place = self.place(kind, layer)
        if index >= place.stop - place.start:
            raise InputError(
                f"There is no {name}: layer {layer} has {place.stop - place.start} {kind} "
                "that can be scaled, counted from 0."
            )
        return place.start + index

    def to_dict(self) -> dict[str, int | list[int]]:
        """Counts that are equal in every layer are written once."""
        short = {
            kind: counts[0] if len(set(counts)) == 1 else list(counts)
            for kind, counts in (("heads", self.heads), ("neurons", self.neurons))
        }
        return {"layers": self.layers, "hidden": self.hidden, **short}

    @classmethod
    def from_dict(cls, fields: dict) -> "Shape":
        def by_layer(counts: int | list[int]) -> tuple[int, ...]:
            return (counts,) * fields["layers"] if isinstance(counts, int) else tuple(counts)

        return cls(fields["hidden"], by_layer(fields["heads"]), by_layer(fields["neurons"]))
