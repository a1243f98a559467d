"""A Kronecker-factored Fisher matrix for each output projection, from one pass over the guard text.

In coordinates that it whitens, every direction of an update costs about the same KL. The gradient there
is the natural gradient, and weight decay is a penalty on KL that has no sampling noise.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from rasteer.config.methods import AdaptConfig
from rasteer.errors import RasteerError
from rasteer.measure.guard import Passage, guarded_tokens, hash_passages
from rasteer.model.anatomy.parts import device_of
from rasteer.model.anatomy.sites import Site
from rasteer.model.execution.batching import Batch
from rasteer.model.execution.products import linear
from rasteer.model.execution.runner import Runner
from rasteer.model.execution.vocabulary import token_log_odds
from rasteer.storage.cache import cached_tensors


@dataclass(frozen=True)
class Whitener:
    """The inputs' second moment to the power -1/2 is `floor` * I + basis @ diag(scales) @ basis.T.

    Whitened inputs have a mean square length of 1. So has the log-likelihood's gradient with respect to
    the output, once multiplied by `output_scale`. A `stack` of whiteners has a leading axis of sites.
    """

    basis: Tensor  # [inputs, sketch], in bf16
    scales: Tensor  # [sketch]
    floor: Tensor
    output_scale: Tensor

    @classmethod
    def stack(cls, whiteners: Sequence["Whitener"]) -> "Whitener":
        basis, scales, floor, output_scale = map(
            torch.stack, zip(*(vars(one).values() for one in whiteners), strict=True)
        )
        return cls(basis.float(), scales[:, None], floor[:, None, None], output_scale[:, None, None])

    def __call__(self, rows: Tensor) -> Tensor:
        """[..., rank, inputs] -> [..., rank, inputs]"""
        basis = self.basis.float()
        return self.floor * rows + (rows @ basis * self.scales) @ basis.mT

    def inverse(self, rows: Tensor) -> Tensor:
        """By the Woodbury identity, since rounding has left the basis not quite orthonormal."""
        basis = self.basis.float()
        inner = self.floor * torch.eye(len(self.scales)).to(basis) + self.scales[:, None] * (basis.T @ basis)
        solved = torch.linalg.solve(inner.cpu(), (self.scales * (rows @ basis)).T.cpu()).T.to(basis)
        return (rows - solved @ basis.T) / self.floor


@dataclass(frozen=True)
class GuardStatistics:
    """`states` holds each passage's last hidden states under the base model: [guarded tokens, hidden]."""

    whiteners: dict[str, Whitener]
    states: dict[Passage, Tensor]


class Text(NamedTuple):
    """Passages, and how much their inputs count. The first text of a mixture also scales the outputs."""

    passages: Sequence[Passage]
    weight: float = 1.0


def guard_statistics(
    runner: Runner, texts: Sequence[Text], sites: Sequence[Site], config: AdaptConfig, of_odds: bool = False
) -> GuardStatistics:
    """They are cached, so a second task on the same model reuses them.

    The Fisher matrix is blind to tokens that the model is sure of. With `of_odds`, the gradients are those of
    the log-odds, in which every token counts.
    """
    texts = [text for text in texts if text.passages]
    mixture = [(hash_passages(text.passages), text.weight) for text in texts]
    key = runner.key, mixture, [site.name for site in sites], config.sketch, config.damping, of_odds
    tensors = cached_tensors("whitening", key, partial(_estimate, runner, texts, sites, config, of_odds))
    whiteners = {
        site.name: Whitener(
            *(tensors[f"{site.name}.{part}"].to(device_of(site.module)) for part in Whitener.__annotations__)
        )
        for site in sites
    }
    passages = [passage for text in texts for passage in text.passages]
    states = tensors["states"].split(list(map(len, passages)))
    return GuardStatistics(whiteners, dict(zip(passages, states, strict=True)))


class _Moments:
    """One site's sums. The second moment itself would take gigabytes, so it is kept as a Nyström sketch."""

    def __init__(self, probes: Tensor) -> None:
        self.probes, self.sketch = probes, torch.zeros_like(probes)  # Both [inputs, sketch].
        self.trace, self.weight, self.gradients = (probes.new_zeros(()) for _ in range(3))

    def add(self, inputs: Tensor, gradients: Tensor) -> None:
        """A position counts as far as predictions depend on it: a shared prefix much, padding nothing."""
        inputs, lengths = inputs.flatten(0, -2).float(), gradients.flatten(0, -2).float().norm(dim=1)
        self.sketch += linear(inputs.T, (linear(inputs, self.probes.T) * lengths[:, None]).T)
        self.trace += lengths @ inputs.square().sum(1)
        self.weight += lengths.sum()
        self.gradients += lengths.square().sum()

    def mix_in(self, other: "_Moments", weight: float) -> None:
        """Add `weight` times the other's mean second moment to this one's."""
        factor = weight * self.weight / other.weight.clamp_min(1e-30)
        self.sketch += factor * other.sketch
        self.trace += factor * other.trace

    def whitener(self, tokens: int, damping: float) -> Whitener:
        if not (self.sketch.isfinite().all() and self.gradients.isfinite()):
            raise RasteerError("Gradients overflow in this dtype. Use --dtype bfloat16 or float32.")
        trace, inputs = self.trace.cpu().clamp_min(1e-30), len(self.probes)
        basis, values = _nystrom(self.probes.cpu(), self.sketch.cpu() * inputs / trace)
        # What the sketch missed is taken to be spread evenly. The eigenvalues' mean is 1.
        rest = (1 - values.sum() / inputs).clamp_min(0)
        scales, floor = (values + rest + damping).rsqrt(), (rest + damping).rsqrt()
        whitened = scales.square() @ (values + rest) + (inputs - len(values)) * rest * floor**2
        unit = (whitened * trace / inputs / self.weight.cpu().clamp_min(1e-30)).rsqrt()
        output_scale = (self.gradients.cpu() / tokens).rsqrt().nan_to_num(posinf=0)
        return Whitener(basis.bfloat16(), unit * (scales - floor), unit * floor, output_scale)


def _nystrom(probes: Tensor, sketch: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvectors [inputs, sketch] and eigenvalues [sketch] of a matrix, from its product with `probes`."""
    # The shift keeps the small system positive definite where the inputs span few directions.
    shifted = (sketch + 1e-3 * probes).double()
    core = probes.double().T @ shifted
    root = torch.linalg.solve_triangular(torch.linalg.cholesky((core + core.T) / 2), shifted.T, upper=False)
    values, vectors = torch.linalg.eigh(root @ root.T)
    return (root.T @ vectors / values.sqrt()).float(), values.float()


def _estimate(
    runner: Runner, texts: Sequence[Text], sites: Sequence[Site], config: AdaptConfig, of_odds: bool
) -> dict[str, Tensor]:
    @cache
    def probes(inputs: int, device: torch.device) -> Tensor:
        drawn = torch.randn(inputs, min(inputs, config.sketch), generator=torch.Generator().manual_seed(0))
        return torch.linalg.qr(drawn).Q.to(device)

    mixed, states = dict[str, _Moments](), list[Tensor]()
    for passages, weight in texts:
        moments = {
            site.name: _Moments(probes(site.count * site.width, device_of(site.module))) for site in sites
        }
        work, by_index = partial(_accumulate, runner, sites, moments, of_odds), dict[int, Tensor]()
        batches = runner.batches(passages, Passage.spans, work, "Estimating Fisher information")
        with runner.bf16():
            for indices, parts in batches:
                by_index.update(zip(indices, parts, strict=True))
        states += [by_index[index] for index in range(len(passages))]
        for name, first in mixed.items():
            first.mix_in(moments[name], weight)
        mixed = mixed or moments
    tensors = {"states": torch.cat(states)}
    for name, site_moments in mixed.items():
        whitener = site_moments.whitener(sum(map(len, texts[0].passages)), config.damping)
        tensors |= {f"{name}.{part}": tensor for part, tensor in vars(whitener).items()}
    return tensors


def _accumulate(
    runner: Runner,
    sites: Sequence[Site],
    moments: dict[str, _Moments],
    of_odds: bool,
    passages: list[Passage],
    batch: Batch,
) -> list[Tensor]:
    """Returns each passage's states. Where the model sampled their tokens, this is its true Fisher matrix."""
    # Asking for the anchor's gradient makes autograd visit every site, and compute nothing for the weights.
    anchor = torch.zeros((), requires_grad=True)

    def tap(site_moments: _Moments, module: nn.Module, args: tuple, output: Tensor) -> Tensor:
        tapped = output + anchor
        tapped.register_hook(partial(site_moments.add, args[0].detach()))
        return tapped

    with ExitStack() as hooks, torch.enable_grad():
        for site in sites:
            hooks.enter_context(site.module.register_forward_hook(partial(tap, moments[site.name])))
        states = runner.hidden(batch)[batch.all_slots]
        odds, _ = token_log_odds(runner.anatomy, states, guarded_tokens(passages))
        # Random signs keep the tokens' gradients from adding up, as sampling does for the likelihood's.
        signs = torch.randint(2, odds.shape, generator=torch.Generator().manual_seed(len(odds))) * 2 - 1
        torch.autograd.grad((odds * signs.to(odds) if of_odds else softplus(-odds)).sum(), anchor)
    return list(states.detach().cpu().split(list(map(len, passages))))
