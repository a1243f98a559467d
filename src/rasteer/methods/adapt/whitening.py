"""A Kronecker-factored Fisher matrix for each output projection, from one pass over the guard text.

In coordinates that it whitens, every direction of an update costs about the same KL. The gradient there
is the natural gradient, and weight decay is a penalty on KL that has no sampling noise.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rasteer.config.methods import AdaptConfig
from rasteer.errors import RasteerError
from rasteer.measure.guard import Passage, hash_passages
from rasteer.model.anatomy import Site
from rasteer.model.batching import Batch
from rasteer.model.parts import device_of, fp32_product
from rasteer.model.runner import Runner
from rasteer.model.vocabulary import token_losses
from rasteer.storage import cached


@dataclass(frozen=True)
class Whitener:
    """The inputs' second moment to the power -1/2 is `floor` * I + basis @ diag(scales) @ basis.T.

    Whitened inputs have a mean square length of 1. So has the log-likelihood's gradient with respect to
    the output, once multiplied by `output_scale`.
    """

    basis: Tensor  # [inputs, sketch], in bf16
    scales: Tensor  # [sketch]
    floor: Tensor
    output_scale: Tensor

    def __call__(self, rows: Tensor) -> Tensor:
        """[rank, inputs] -> [rank, inputs]"""
        return self.floor * rows + fp32_product(fp32_product(rows, self.basis.T) * self.scales, self.basis)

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


def guard_statistics(
    runner: Runner, passages: Sequence[Passage], sites: Sequence[Site], config: AdaptConfig
) -> GuardStatistics:
    """They are cached, so a second task on the same model reuses them."""

    def save(tensors: dict[str, Tensor], path: Path) -> None:
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)

    key = runner.key, hash_passages(passages), [site.name for site in sites], config.sketch, config.damping
    found = cached("whitening", key, partial(_estimate, runner, passages, sites, config), save, load_file)
    whiteners = {
        site.name: Whitener(
            *(found[f"{site.name}.{part}"].to(device_of(site.module)) for part in Whitener.__annotations__)
        )
        for site in sites
    }
    return GuardStatistics(
        whiteners, dict(zip(passages, found["states"].split(list(map(len, passages))), strict=True))
    )


class _Moments:
    """One site's sums. The second moment itself would take gigabytes, so it is kept as a Nyström sketch."""

    def __init__(self, probes: Tensor) -> None:
        self.probes, self.sketch = probes, torch.zeros_like(probes)  # Both [inputs, sketch].
        self.trace, self.weight, self.gradients = (probes.new_zeros(()) for _ in range(3))

    def add(self, inputs: Tensor, gradients: Tensor) -> None:
        """A position counts as far as predictions depend on it: a shared prefix much, padding nothing."""
        inputs, lengths = inputs.flatten(0, -2).float(), gradients.flatten(0, -2).float().norm(dim=1)
        self.sketch.addmm_(inputs.T, (inputs @ self.probes) * lengths[:, None])
        self.trace += lengths @ inputs.square().sum(1)
        self.weight += lengths.sum()
        self.gradients += lengths.square().sum()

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
    runner: Runner, passages: Sequence[Passage], sites: Sequence[Site], config: AdaptConfig
) -> dict[str, Tensor]:
    @cache
    def probes(inputs: int, device: torch.device) -> Tensor:
        drawn = torch.randn(inputs, min(inputs, config.sketch), generator=torch.Generator().manual_seed(0))
        return torch.linalg.qr(drawn).Q.to(device)

    moments = {site.name: _Moments(probes(site.count * site.width, device_of(site.module))) for site in sites}
    work = partial(_accumulate, runner, sites, moments)
    states: dict[int, Tensor] = {}
    for indices, found in runner.batches(passages, Passage.spans, work, "Estimating Fisher information"):
        states.update(zip(indices, found, strict=True))
    tensors = {"states": torch.cat([states[index] for index in range(len(passages))])}
    for name, own in moments.items():
        whitener = own.whitener(len(tensors["states"]), config.damping)
        tensors |= {f"{name}.{part}": tensor for part, tensor in vars(whitener).items()}
    return tensors


def _accumulate(
    runner: Runner, sites: Sequence[Site], moments: dict[str, _Moments], passages: list[Passage], batch: Batch
) -> list[Tensor]:
    """Returns each passage's states. The model sampled their tokens, so this is its true Fisher matrix."""
    # Asking for the anchor's gradient makes autograd visit every site, and compute nothing for the weights.
    anchor = torch.zeros((), requires_grad=True)

    def tap(own: _Moments, module: nn.Module, args: tuple, output: Tensor) -> Tensor:
        tapped = output + anchor
        tapped.register_hook(partial(own.add, args[0].detach()))
        return tapped

    with ExitStack() as hooks, torch.enable_grad():
        for site in sites:
            hooks.enter_context(site.module.register_forward_hook(partial(tap, moments[site.name])))
        states = runner.hidden(batch)[batch.all_slots]
        tokens = [token for passage in passages for token in passage.tokens[passage.start :]]
        torch.autograd.grad(token_losses(runner.anatomy, states, tokens).sum(), anchor)
    return list(states.detach().cpu().split(list(map(len, passages))))
