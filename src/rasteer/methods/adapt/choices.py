"""What an update of the last layer is solved for: make a rule's edits, and tip no other choice of token."""

from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from rasteer.config.methods import LastLayerConfig
from rasteer.errors import log
from rasteer.methods.adapt.targets import Edited, huber
from rasteer.model.anatomy.sites import Anatomy, Site
from rasteer.progress import progress

# As a logit, this rules a token out. Infinity would make gradients NaN.
_NEVER = -1e4


class Positions(NamedTuple):
    """The base model, where it predicts the tokens of some passages."""

    states: Tensor  # [positions, hidden]
    inputs: Tensor  # [positions, inputs]: the site's, divided as the norms after it divide its output
    logits: Tensor  # [positions, rivals]
    top: Tensor  # [positions, rivals]: the likeliest tokens, best first


class Edits(NamedTuple):
    """`lifts` holds (position, token, weight). `written` and `replaced` are the tokens that edits recur with.

    `marked` is all edited positions, lifted or not. Mended replies come first, and each ends at one of
    `mended_ends`. Held replies follow, up to `everyday`.
    """

    lifts: list[tuple[int, int, float]]
    written: list[int]
    replaced: list[int]
    marked: list[int]
    everyday: int
    mended_ends: list[int]


def recurring_edits(
    replies: Sequence[Edited], greedy: Sequence[int], config: LastLayerConfig
) -> Edits | None:
    """An edit that one reply alone has is its content, and one layer could only learn that by heart.

    `greedy` is the base model's choice at each position of the replies in turn.
    """
    pairs: list[tuple[int, int]] = []  # Each position's token, after the one before it.
    weights: dict[int, float] = {}
    for passage, places in replies:
        weights |= {len(pairs) + place: min(1, config.most_edits / len(places)) for place in places}
        pairs += zip(passage.tokens[passage.start - 1 : -1], passage.tokens[passage.start :], strict=True)
    edited = [at for at, weight in weights.items() if weight == 1]
    written = _recurring([pairs[at][1] for at in edited], config.most_tokens)
    replaced = _recurring([greedy[at] for at in edited if greedy[at] != pairs[at][1]], config.most_tokens)
    lifts = [
        (at, pairs[at][1], weight)
        for at, weight in weights.items()
        if pairs[at][1] in written or greedy[at] in replaced
    ]
    # Where a reply makes the same choice unaided, it is one more example of the edit.
    counts = Counter(pairs[at] for at in edited)
    lifts += [
        (at, pair[1], config.unaided_weight)
        for at, pair in enumerate(pairs)
        if at not in weights and counts[pair] > 1 and pair[1] in written
    ]
    ends = list(accumulate(len(marked.passage) for marked in replies if marked.places))
    return Edits(lifts, written, replaced, list(weights), len(pairs), ends) if lifts else None


def _recurring(tokens: list[int], most: int) -> list[int]:
    return [token for token, count in Counter(tokens).most_common(most) if count > 1]


class Choices:
    """Each position has columns: its likeliest tokens, and then the tokens that the edits write."""

    def __init__(
        self, anatomy: Anatomy, site: Site, positions: Positions, edits: Edits, config: LastLayerConfig
    ) -> None:
        self._anatomy, self._site, self._config, self._mended_ends = anatomy, site, config, edits.mended_ends
        top = positions.top
        written, replaced = top.new_tensor(edits.written), top.new_tensor(edits.replaced)
        self._lifted, due = top.new_tensor([lift[:2] for lift in edits.lifts]).T
        self._lift_weights = positions.logits.new_tensor([weight for _, _, weight in edits.lifts])
        tokens = torch.cat([top, written.expand(len(top), -1)], 1)
        is_listed = (top[:, :, None] == written).any(1)
        logits = self._logits(positions.states, written).masked_fill(is_listed, _NEVER)
        self._base = torch.cat([positions.logits, logits], 1)
        distinct, index = due.unique(return_inverse=True)
        self._due = self._logits(positions.states[self._lifted], distinct).gather(1, index[:, None])[:, 0]
        # A word that merely follows a cut need only beat the token that was cut.
        rivals = tokens[self._lifted]
        is_rival = torch.isin(due, written)[:, None] | torch.isin(rivals, replaced)
        self._is_rival = is_rival & (rivals != due[:, None])
        weights = self._weigh(tokens, edits, written, replaced)
        used, columns = torch.cat([top.flatten(), written, due]).unique(return_inverse=True)
        top_columns, self._written_columns, self._due_columns = columns.split(
            [top.numel(), len(written), len(due)]
        )
        self._top_columns = top_columns.view_as(top)
        self._whiten(positions.inputs, self._vectors(used), weights)

    def solve(self, seed: int) -> tuple[Tensor, Tensor]:
        """The firmest update that still makes the edits: down [rank, inputs], up [hidden, rank]."""
        for weight in self._config.unrelated_weights:
            down, up = self._minimised(torch.where(self._is_unrelated, weight, 1.0) * self._held, seed)
            missed = self._lifted[self._read(down, up)[1].amin(1) <= 0].tolist()
            unlearnt = {bisect(self._mended_ends, at) for at in missed if at < self._mended_ends[-1]}
            learnt = 1 - len(unlearnt) / len(self._mended_ends)
            log.debug("Holding with a weight of %g learns %.0f%% of the replies.", weight, 100 * learnt)
            if learnt >= self._config.learnt:
                break
        return down @ self._input_whitener, self._output_whitener.T @ up

    @torch.enable_grad()
    def _minimised(self, pair_weights: Tensor, seed: int) -> tuple[Tensor, Tensor]:
        config, inputs, hidden = self._config, self._inputs.shape[1], self._token_vectors.shape[1]
        up = config.noise * torch.randn(hidden, config.rank, generator=torch.Generator().manual_seed(seed))
        down, up = self._inputs.new_zeros(config.rank, inputs), up.to(self._inputs)
        optimiser = torch.optim.Adam([down.requires_grad_(), up.requires_grad_()], betas=(0.9, 0.99))
        # So that a step moves the logits about as far in a model of any width.
        scale = (inputs * hidden) ** -0.25 / 4
        with progress("Training the last layer", config.steps) as advance:
            for step in range(config.steps):
                optimiser.param_groups[0]["lr"] = config.learning_rate * min(1, 2 - 2 * step / config.steps)
                optimiser.zero_grad()
                self._loss(scale * down, scale * up, pair_weights).backward()
                optimiser.step()
                advance(1)
        return scale * down.detach(), scale * up.detach()

    def _read(self, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        """Under a whitened update: the logits, and the lifted tokens' leads. Both have the columns."""
        amounts, effects = self._inputs @ down.T, self._token_vectors @ up  # Both [..., rank].
        of_top = effects.index_select(0, self._top_columns.flatten()).view(*self._top_columns.shape, -1)
        moves = (of_top * amounts[:, None]).sum(-1), amounts @ effects[self._written_columns].T
        logits = self._base + torch.cat(moves, 1)
        due = self._due + (amounts[self._lifted] * effects[self._due_columns]).sum(1)
        return logits, due[:, None] - logits[self._lifted].masked_fill(~self._is_rival, _NEVER)

    def _loss(self, down: Tensor, up: Tensor, pair_weights: Tensor) -> Tensor:
        logits, leads = self._read(down, up)
        drift = _chances(logits) - _chances(self._base)
        held = (torch.maximum(drift, -drift * self._is_two_sided) * pair_weights).sum()
        odds = -(-leads).logsumexp(1)
        lifted = huber((self._config.lifted_odds - odds).relu(), 1) @ self._lift_weights
        size = ((down @ down.T) * (up.T @ up)).sum()
        return (lifted + held) / len(self._mended_ends) + self._config.weight_decay * size

    def _weigh(self, tokens: Tensor, edits: Edits, written: Tensor, replaced: Tensor) -> Tensor:
        """Set how each greedy token is held against its rivals. Returns the weights to whiten by."""
        is_reply = (torch.arange(len(tokens)) < edits.everyday)[:, None].to(tokens.device)
        is_edited = torch.isin(tokens, torch.cat([written, replaced]))
        self._is_unrelated = is_reply & ~(is_edited[:, :1] | is_edited[:, 1:])
        # In a reply, it does no harm if a token that the edits write grows surer.
        self._is_two_sided = ~(is_reply & torch.isin(tokens[:, :1], written))
        self._held = torch.where(is_reply, 1.0, self._config.everyday_weight)
        self._held[edits.marked] = 0
        return torch.where(is_reply, self._held, self._config.everyday_whitening)[:, 0]

    def _whiten(self, inputs: Tensor, vectors: Tensor, weights: Tensor) -> None:
        """Inputs by the held positions, and outputs by the directions that would tip their close calls."""
        self._input_whitener = _whitener(inputs, weights, self._config.input_damping)
        chances = _chances(self._base[:, :2])[:, 0]
        tipping = vectors[self._top_columns[:, 1]] - vectors[self._top_columns[:, 0]]
        self._output_whitener = _whitener(
            tipping, weights * chances * (1 - chances), self._config.output_damping
        )
        self._inputs, self._token_vectors = inputs @ self._input_whitener.T, vectors @ self._output_whitener.T

    def _logits(self, states: Tensor, tokens: Tensor) -> Tensor:
        """[positions, hidden] and [tokens] -> [positions, tokens]"""
        bias = self._anatomy.logits(states[:1] * 0)[0].to(states)[tokens]
        return states @ self._unembedding(tokens).T + bias

    def _unembedding(self, tokens: Tensor) -> Tensor:
        vectors = self._anatomy.token_vectors()
        return vectors[tokens.to(vectors.device)].float().to(tokens.device) * self._anatomy.logit_scale

    def _vectors(self, tokens: Tensor) -> Tensor:
        """What each output of the site adds to these tokens' logits: [tokens, hidden]."""
        vectors = self._unembedding(tokens) * self._site.multiplier
        for norm in filter(None, (self._anatomy.final_norm, self._site.norm)):
            vectors = norm.centre(vectors * norm.scale.to(vectors))
        return vectors


def _chances(logits: Tensor) -> Tensor:
    """Each rival's chance against the first column's token alone: [positions, columns - 1]."""
    return (logits[:, 1:] - logits[:, :1]).sigmoid()


def _whitener(rows: Tensor, weights: Tensor, damping: float) -> Tensor:
    """[width, width], for rows [count, width]. `damping` is a share of the mean eigenvalue."""
    moment = ((rows.T * weights) @ rows / weights.sum().clamp_min(1e-30)).cpu()
    identity = torch.eye(len(moment))
    root = torch.linalg.cholesky(moment + (damping * moment.diagonal().mean() + 1e-30) * identity)
    return torch.linalg.solve_triangular(root, identity, upper=False).to(rows)
