"""One sequence run many times at once, each copy with another component's gain at 0.

A copy equals the untouched sequence up to the projection that holds its component. Until then, linear
modules skip it and hand on the untouched result, which saves about half of the work.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from rasteer.model.anatomy.parts import is_linear
from rasteer.model.anatomy.sites import Site
from rasteer.model.chat.encoding import Tokens
from rasteer.model.execution.batching import Batch, Span, lay_out
from rasteer.model.execution.kv_cache import Past, PrefixCache
from rasteer.model.execution.runner import Runner
from rasteer.progress import progress


def locate(runner: Runner, position: int) -> tuple[Site, slice]:
    """The site of the component at `position` in the flat vector, and its inputs there."""
    site = next(site for site in runner.anatomy.sites if site.place.start <= position < site.place.stop)
    start = (position - site.place.start) * site.width
    return site, slice(start, start + site.width)


def last_tokens_batch(runner: Runner, tokens: Tokens, start: int) -> Batch:
    """For the prediction after `tokens`. Those before `start` are its prefix, if the model can cache one."""
    can_cache = runner.caches_prefix and len(tokens) <= runner.longest
    return lay_out([Span(tokens, len(tokens) - 1)], 0, start if can_cache else 0)


@torch.no_grad()
def silencing_effects(
    runner: Runner, tokens: Tokens, right: int, wrong: int, positions: Sequence[int], start: int = 0
) -> dict[int, float]:
    """For each component: (right logit - wrong logit) after `tokens`, less the same with it silenced.

    It is silenced from the token at `start` on.
    """
    order = {site.path: index for index, site in enumerate(runner.anatomy.sites)}
    waiting = sorted(positions, key=lambda position: order[locate(runner, position)[0].path])
    batch = last_tokens_batch(runner, tokens, start)
    size = max(1, runner.inference_tokens // batch.tokens.numel())
    parts = [waiting[first : first + size] for first in range(0, len(waiting), size)]
    run = partial(_logits, runner, batch, runner.prefix_of(batch), start - len(batch.prefix))
    effects: dict[int, float] = {}
    with progress("Silencing components", len(waiting)) as advance:
        for chosen, logits in runner.in_parts(parts, run):
            differences = logits[:, right] - logits[:, wrong]
            effects.update(zip(chosen, (differences[0] - differences[1:]).tolist(), strict=True))
            advance(len(chosen))
    return effects


def _logits(runner: Runner, single: Batch, prefix: Past, start: int, positions: list[int]) -> Tensor:
    """[1 + positions, vocabulary], at the last token of copies of `single`. The first copy is untouched."""
    lines, width = 1 + len(positions), single.tokens.numel()
    paths = [list(range(line * width, (line + 1) * width)) for line in range(lines)]
    depths = None if single.depths is None else single.depths.repeat(lines, 1)
    wanted, slots = [path[-1] for path in paths], [[line] for line in range(lines)]
    copies = Batch(single.tokens.repeat(lines, 1), depths, paths, wanted, slots, single.prefix)
    with _Copies(lines, width, start).hooked(runner, positions):
        return runner.anatomy.logits(runner.hidden(copies, PrefixCache(prefix) if single.prefix else None))


class _Copies:
    """The hooks of one pass. Only the first `_changed` lines can differ from line 0 so far."""

    def __init__(self, lines: int, width: int, start: int) -> None:
        self._grid, self._start, self._changed = (lines, width), start, 1
        self._shortened: nn.Module | None = None

    @contextmanager
    def hooked(self, runner: Runner, positions: list[int]) -> Iterator[None]:
        homes = list(enumerate((locate(runner, position) for position in positions), 1))
        linears = [part for layer in runner.anatomy.layers for part in layer.modules() if is_linear(part)]
        with ExitStack() as hooks:
            for site in runner.anatomy.sites:
                if targets := [(line, inputs) for line, (home, inputs) in homes if home is site]:
                    silence = partial(self._silence, targets)
                    hooks.enter_context(site.module.register_forward_pre_hook(silence))
            for module in linears:
                hooks.enter_context(module.register_forward_pre_hook(self._shorten))
                hooks.enter_context(module.register_forward_hook(self._fill))
            yield

    def _silence(self, targets: list[tuple[int, slice]], module: nn.Module, args: tuple) -> tuple:
        values = args[0].reshape(*self._grid, -1).clone()
        for line, inputs in targets:
            values[line, self._start :, inputs] = 0
            self._changed = max(self._changed, line + 1)
        return (values.view(args[0].shape), *args[1:])

    def _shorten(self, module: nn.Module, args: tuple) -> tuple | None:
        # Experts see scattered tokens, and a module within an adapter's wrapper is shortened already.
        is_whole = len(args) == 1 and args[0].dim() == 3 and args[0].shape[:2] == self._grid
        if not is_whole or self._changed == self._grid[0]:
            return None
        self._shortened = module
        return (args[0][: self._changed],)

    def _fill(self, module: nn.Module, args: tuple, output: Tensor) -> Tensor | None:
        if self._shortened is not module:
            return None
        self._shortened = None
        return torch.cat([output, output[:1].expand(self._grid[0] - len(output), -1, -1)])
