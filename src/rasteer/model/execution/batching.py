"""Laying token sequences out in batches, so that a shared prefix runs once.

Sorted sequences are merged into prefix trees. Each tree is one line of the batch, with a mask
that lets a token see only its ancestors. A model that ignores such masks gets one sequence a line.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rasteer.model.chat.encoding import Tokens, shared_length

# Attention over a tree costs its width squared, so trees stay narrow unless they share much.
_TREE_WIDTH = 160
# A line of this many tokens spends about as much on attention as on everything else.
_ATTENTION_WIDTH = 2500


class Span(NamedTuple):
    """Tokens, and the first position whose prediction is wanted; all later ones are wanted too."""

    tokens: Tokens
    start: int


@dataclass
class _Tree:
    tokens: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    paths: list[list[int]] = field(default_factory=list)
    last: Tokens = ()
    prefix: int = 0  # How many tokens all its sequences share.

    def accepts(self, tokens: Tokens, widest: int) -> bool:
        shared = shared_length(self.last, tokens)
        width = len(self.tokens) + len(tokens) - shared
        return shared > 0 and width <= min(
            widest, max(_TREE_WIDTH, len(tokens) + shared, self._worth(shared))
        )

    def _worth(self, shared: int) -> float:
        """The width at which more attention costs as much as running the common prefix again would."""
        prefix = min(shared, self.prefix)
        return prefix + math.sqrt(prefix * (prefix + _ATTENTION_WIDTH))

    def add(self, tokens: Tokens) -> None:
        shared = shared_length(self.last, tokens)
        fresh = range(len(self.tokens), len(self.tokens) + len(tokens) - shared)
        self.paths.append([*(self.paths[-1][:shared] if shared else []), *fresh])
        self.tokens += tokens[shared:]
        self.depths += range(shared, len(tokens))
        self.last, self.prefix = tokens, min(self.prefix, shared) if self.last else len(tokens)


@dataclass(frozen=True)
class Batch:
    """Places count through the flattened [lines, width] grid. Every line comes after `prefix`.

    `paths[s]` holds the place of each token of span s after that. `wanted` lists the distinct places to
    be read, and `slots[s]` holds, for each wanted position of span s, its index in `wanted`.
    """

    tokens: Tensor  # [lines, width]
    depths: Tensor | None  # [lines, width]; None when there is no prefix and no line branches
    paths: list[list[int]]
    wanted: list[int]
    slots: list[list[int]]
    prefix: Tokens = ()

    @property
    def all_slots(self) -> list[int]:
        """Every span's slots in turn."""
        return [slot for span_slots in self.slots for slot in span_slots]

    @property
    def size(self) -> int:
        return len(self.prefix) + self.tokens.numel()

    def whole_paths(self) -> list[list[int]]:
        """`paths` with the prefix, whose places then come before those of the grid."""
        start = len(self.prefix)
        return [[*range(start), *(start + place for place in path)] for path in self.paths]

    def visible(self) -> Tensor:
        """[lines, 1, width, width]: whether each token may attend to each other."""
        assert self.depths is not None
        width = self.depths.shape[1]
        earlier = torch.ones(width, width, dtype=torch.bool).tril()
        # Trees are stored depth first, so a token's subtree ends at the next token that is no deeper.
        leaves_subtree = (self.depths[:, :, None] <= self.depths[:, None, :]) & earlier.tril(-1)
        return (earlier & (leaves_subtree.cumsum(1, dtype=torch.int32) == 0))[:, None]


def _grow(spans: Sequence[Span], widest: int) -> tuple[list[_Tree], list[tuple[int, int]]]:
    trees: list[_Tree] = []
    homes = [(0, 0)] * len(spans)
    for index in sorted(range(len(spans)), key=lambda index: spans[index].tokens):
        tokens = spans[index].tokens
        if not trees or not trees[-1].accepts(tokens, widest):
            trees.append(_Tree())
        trees[-1].add(tokens)
        homes[index] = len(trees) - 1, len(trees[-1].paths) - 1
    return trees, homes


def pack_trees_into_rows(trees: list[_Tree], widest: int) -> list[list[int]]:
    """Put several trees on one line where they fit, in the arrangement that needs the least padding."""
    sizes = [len(tree.tokens) for tree in trees]
    order = sorted(range(len(trees)), key=lambda index: -sizes[index])
    best = [[index] for index in order]
    least = len(trees) * max(sizes) * 0.95
    for count in range(len(trees) - 1, 0, -1) if len(trees) < 24 else _line_counts(sum(sizes), len(trees)):
        lines: list[list[int]] = [[] for _ in range(count)]
        widths = [0] * count
        for index in order:
            shortest = widths.index(min(widths))
            lines[shortest].append(index)
            widths[shortest] += sizes[index]
        cost = count * max(widths) * (1 + (max(widths) - max(sizes)) / _ATTENTION_WIDTH)
        if max(widths) <= widest and cost < least:
            best, least = lines, cost
    return best


def _line_counts(tokens: int, trees: int) -> list[int]:
    return [min(trees, max(1, tokens // width)) for width in (_TREE_WIDTH, 2 * _TREE_WIDTH, 3 * _TREE_WIDTH)]


def lay_out(spans: Sequence[Span], widest: int, prefix: int = 0) -> Batch:
    """No line that holds several sequences is longer than `widest`; 0 means one sequence a line.

    The spans' first `prefix` tokens, which they share, are set apart.
    """
    if prefix:
        rest = lay_out([Span(span.tokens[prefix:], span.start - prefix) for span in spans], widest - prefix)
        straight = torch.arange(rest.tokens.shape[1]).expand_as(rest.tokens)
        return replace(
            rest, depths=straight if rest.depths is None else rest.depths, prefix=spans[0].tokens[:prefix]
        )
    if any(len(span.tokens) > widest for span in spans):
        widest = 0  # A tree's mask would replace the sliding window that this sequence needs.
    trees, homes = _grow(spans, widest)
    lines = pack_trees_into_rows(trees, widest)
    width = max(sum(len(trees[index].tokens) for index in line) for line in lines)
    tokens: list[int] = []
    depths: list[int] = []
    offsets = {}
    for line in lines:
        for index in line:
            offsets[index] = len(tokens)
            tokens += trees[index].tokens
            depths += trees[index].depths
        # Padding follows the real tokens, where a causal model cannot see it.
        padding = -len(tokens) % width
        tokens += [tokens[-1]] * padding
        depths += [0] * padding
    paths = [[offsets[tree] + place for place in trees[tree].paths[path]] for tree, path in homes]
    wanted: dict[int, int] = {}
    slots = [
        [wanted.setdefault(place, len(wanted)) for place in path[span.start :]]
        for span, path in zip(spans, paths, strict=True)
    ]
    branches = len(lines) < len(trees) or any(len(tree.paths) > 1 for tree in trees)
    grid = torch.tensor(depths).view(-1, width) if branches else None
    return Batch(torch.tensor(tokens).view(-1, width), grid, paths, list(wanted), slots)
