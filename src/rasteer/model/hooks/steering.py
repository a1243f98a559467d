"""Gains and low-rank updates as hooks on the output projections, and gradients with respect to gains.

Outside this module a set of gains is a mapping from component names, or a flat vector [components].
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from rasteer.model.anatomy.parts import device_of
from rasteer.model.anatomy.shape import Shape
from rasteer.model.anatomy.sites import Site

Gains = Mapping[str, float]


def to_vector(shape: Shape, gains: Gains) -> Tensor:
    vector = torch.ones(shape.size, dtype=torch.float32)
    vector[[shape.position(name) for name in gains]] = torch.tensor(list(gains.values()), dtype=torch.float32)
    return vector


def to_mapping(shape: Shape, vector: Tensor) -> dict[str, float]:
    """Rounded as a patch file holds them, so that what is measured is what is shipped."""
    changed = ((vector - 1).abs() >= 5e-4).nonzero()[:, 0]
    pairs = zip(changed.tolist(), vector[changed].tolist(), strict=True)
    return {shape.name(position): round(gain, 3) for position, gain in pairs}


def to_tensors(factors: Mapping[str, tuple[Any, Any]]) -> dict[str, tuple[Tensor, Tensor]]:
    """A patch's arrays, as `updated` takes them."""
    in_fp32 = partial(torch.tensor, dtype=torch.float32)
    return {site: (in_fp32(down), in_fp32(up)) for site, (down, up) in factors.items()}


def column_gains(site: Site, vector: Tensor) -> Tensor:
    """The factor for each input of one projection: [components] -> [site.count * site.width]."""
    return vector[site.place].repeat_interleave(site.width)


@contextmanager
def scaled(sites: Sequence[Site], vector: Tensor) -> Iterator[None]:
    """Apply gains [components] at every position. Only these hooks are removed afterwards."""
    with ExitStack() as hooks:
        for site in sites:
            columns = column_gains(site, vector)
            if (columns == 1).all():
                continue
            if site.dtype == torch.float16 and columns.abs().max() > 1:
                # A scaled activation can overflow fp16 where the folded weights would not.
                shrink = float(2 ** columns.detach().abs().max().log2().ceil())
                columns = columns / shrink
                restore = partial(_restore, shrink, site.bias())
                hooks.enter_context(site.module.register_forward_hook(restore, prepend=True))
            multiply = partial(_multiply, columns.to(device_of(site.module)))
            hooks.enter_context(site.module.register_forward_pre_hook(multiply))
        yield


def _multiply(columns: Tensor, module: nn.Module, args: tuple) -> tuple:
    return ((args[0] * columns.to(args[0].device)).to(args[0].dtype), *args[1:])


def _restore(shrink: float, bias: Tensor, module: nn.Module, args: tuple, output: Tensor) -> Tensor:
    bias = bias.to(output.device)
    return ((output.float() - bias) * shrink + bias).to(output.dtype)


class _Tap(torch.autograd.Function):
    """Applies gains, and reports activation times gradient: the gradient of a gain at each position."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, anchor: Tensor, columns: Tensor, report: Callable) -> Tensor:
        ctx.save_for_backward(inputs, columns)
        ctx.report = report
        return (inputs * columns).to(inputs.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple:
        inputs, columns = ctx.saved_tensors
        ctx.report(inputs.float() * gradient)
        return (gradient * columns).to(gradient.dtype), torch.zeros(()), None, None


def pooling_matrix(cells: Tensor, weights: Tensor, pools: int, positions: int) -> Tensor:
    """Sparse [pools, positions], with `weights` [count] at `cells` [2, count]."""
    # torch 2.11 warns unless this is switched off by name, even if the call itself asks for no checks.
    with torch.sparse.check_sparse_tensor_invariants(False):
        return torch.sparse_coo_tensor(cells, weights, (pools, positions))


def gain_gradients(
    sites: Sequence[Site], vector: Tensor, pooling: Tensor, objective: Callable[[], Tensor]
) -> Tensor:
    """Run `objective` under the gains, and differentiate it by a separate copy of them at each position.

    `pooling` is sparse [pools, positions], and sums those gradients into the result: [pools, components].
    Its positions count through the objective's passes in turn: a prefix, and then the grid.
    """
    # Asking for the anchor's gradient makes autograd visit every tap, and compute nothing for the weights.
    anchor = torch.zeros((), requires_grad=True)
    pooled: dict[str, Tensor] = {}
    passed: Counter[str] = Counter()

    @cache
    def pools(start: int, count: int) -> Tensor:
        return pooling.index_select(1, torch.arange(start, start + count))

    def report(site: Site, start: int, by_position: Tensor) -> None:
        by_component = by_position.reshape(-1, site.count, site.width)
        by_component = by_component.sum(-1) if site.width > 1 else by_component[..., 0]
        if by_component.device.type == "mps":
            by_component = by_component.cpu()  # It has no sparse product in every torch that we support.
        sums = torch.sparse.mm(pools(start, len(by_component)).to(by_component.device), by_component)
        pooled[site.path] = sums + pooled[site.path] if site.path in pooled else sums

    def tap(site: Site, columns: Tensor, module: nn.Module, args: tuple) -> tuple:
        report_here = partial(report, site, passed[site.path])
        passed[site.path] += args[0].shape[:-1].numel()
        return (_Tap.apply(args[0], anchor, columns.to(args[0].device), report_here), *args[1:])

    with ExitStack() as hooks, torch.enable_grad():
        for site in sites:
            columns = column_gains(site, vector).to(device_of(site.module))
            hooks.enter_context(site.module.register_forward_pre_hook(partial(tap, site, columns)))
        torch.autograd.grad(objective(), anchor)
    return torch.cat([pooled[site.path].cpu() for site in sorted(sites, key=lambda s: s.place.start)], dim=1)


@contextmanager
def updated(sites: Sequence[Site], factors: Mapping[str, tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Add up @ down to the weight of each named site: down [rank, inputs] and up [hidden, rank], in fp32."""
    with ExitStack() as hooks:
        for site in sites:
            if site.name in factors:
                down, up = (factor.to(device_of(site.module)) for factor in factors[site.name])
                # First, so that other hooks see the output of the updated weight.
                hooks.enter_context(site.module.register_forward_hook(partial(_add, down, up), prepend=True))
        yield


def _add(down: Tensor, up: Tensor, module: nn.Module, args: tuple, output: Tensor) -> Tensor:
    # Autocast would only round the inputs again.
    inputs = args[0] if torch.is_autocast_enabled("cpu") else args[0].to(down)
    return output + (inputs @ down.T @ up.T).to(output)
