"""Reading a forward pass: the components' activations, and how large their writes are beside the stream."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from rasteer.model.anatomy.parts import Norm
from rasteer.model.anatomy.sites import Anatomy, Site
from rasteer.model.execution.batching import Batch
from rasteer.model.execution.kv_cache import PrefixCache
from rasteer.model.execution.runner import Runner
from rasteer.model.hooks.steering import Gains, column_gains, to_vector


@dataclass(frozen=True)
class Capture:
    """`activations[site.path] @ site.directions()` is what the site's components write to the stream."""

    states: Tensor  # [wanted, hidden]: the last, normed
    spread: Tensor  # [wanted, 1]: what the final norm divides by
    activations: dict[str, Tensor]  # each [wanted, site.count * site.width]


def capture(runner: Runner, batch: Batch, sites: Sequence[Site], gains: Gains | None = None) -> Capture:
    """Run the batch under `gains`, which the activations then include."""
    activations: dict[str, Tensor] = {}
    spreads: list[Tensor] = []

    def pick(states: Tensor) -> Tensor:
        return states.flatten(0, -2)[batch.wanted]

    def read_input(site: Site, module: nn.Module, args: tuple) -> None:
        activations[site.path] = pick(args[0]).float()

    def divide(path: str, norm: Norm, module: nn.Module, args: tuple, output: Tensor) -> None:
        activations[path] /= norm.spread(pick(output)).to(activations[path].device)

    def read_stream(module: nn.Module, args: tuple) -> None:
        spreads.append(runner.anatomy.final_norm.spread(pick(args[0])))

    with runner.scaled(gains):
        cache = PrefixCache(runner.prefix_of(batch)) if batch.prefix else None
    with ExitStack() as hooks:
        for site in sites:
            hooks.enter_context(site.module.register_forward_pre_hook(partial(read_input, site)))
            if site.norm:
                hooks.enter_context(site.module.register_forward_hook(partial(divide, site.path, site.norm)))
        hooks.enter_context(runner.anatomy.final_norm_module.register_forward_pre_hook(read_stream))
        with runner.scaled(gains):
            states = runner.hidden(batch, cache)
    if gains:
        vector = to_vector(runner.shape, gains)
        for site in sites:
            activations[site.path] *= column_gains(site, vector).to(activations[site.path].device)
    return Capture(states, spreads[-1], activations)


@contextmanager
def write_sizes(anatomy: Anatomy) -> Iterator[Tensor]:
    """Yields [components], which a forward pass fills with the largest ratio of lengths at any position."""
    sizes = torch.zeros(anatomy.shape.size)
    streams: dict[int, Tensor] = {}

    def read_stream(layer: int, module: nn.Module, args: tuple, keywords: dict) -> None:
        stream = args[0] if args else keywords["hidden_states"]
        streams[layer] = stream.detach().flatten(0, -2).float().norm(dim=-1, keepdim=True)

    @torch.no_grad()
    def read_writes(site: Site, module: nn.Module, args: tuple, output: Tensor) -> None:
        lengths = _lengths(site, args[0].reshape(-1, site.count, site.width).float())
        if site.norm:
            lengths /= site.norm.spread(output.flatten(0, -2))
        sizes[site.place] = (lengths / streams[site.layer].to(lengths.device)).amax(0).cpu()

    with ExitStack() as hooks:
        for index, layer in enumerate(anatomy.layers):
            hook = partial(read_stream, index)
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        for site in anatomy.sites:
            hooks.enter_context(site.module.register_forward_hook(partial(read_writes, site)))
        yield sizes


def _lengths(site: Site, values: Tensor) -> Tensor:
    """[positions, count, width] -> [positions, count], without building the writes."""
    directions = site.directions().to(values.device)
    if site.width == 1:
        return values[..., 0].abs() * directions.norm(dim=1)
    by_head = directions.reshape(site.count, site.width, -1)
    return torch.einsum("phv,hvw,phw->ph", values, by_head @ by_head.mT, values).clamp_min(0).sqrt()
