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
from rasteer.model.execution.batching import Batch
from rasteer.model.execution.runner import Runner
from rasteer.progress import progress


def locate(runner: Runner, position: int) -> tuple[Site, slice]:
    """The site of the component at `position` in the flat vector, and its inputs there."""
    site = next(site for site in runner.anatomy.sites if site.place.start <= position < site.place.stop)
    start = (position - site.place.start) * site.width
    return site, slice(start, start + site.width)


@torch.no_grad()
def silencing_effects(
    runner: Runner, tokens: Tokens, right: int, wrong: int, positions: Sequence[int]
) -> dict[int, float]:
    """For each component: (right logit - wrong logit) after `tokens`, less the same with it silenced."""
    order = {site.path: index for index, site in enumerate(runner.anatomy.sites)}
    waiting = sorted(positions, key=lambda position: order[locate(runner, position)[0].path])
    size = max(1, runner.batch_tokens // len(tokens))
    parts = [waiting[start : start + size] for start in range(0, len(waiting), size)]
    effects: dict[int, float] = {}
    with progress("Silencing components", len(waiting)) as advance:
        for chosen, logits in runner.in_parts(parts, partial(_logits, runner, tokens)):
            differences = logits[:, right] - logits[:, wrong]
            effects.update(zip(chosen, (differences[0] - differences[1:]).tolist(), strict=True))
            advance(len(chosen))
    return effects


def _logits(runner: Runner, tokens: Tokens, positions: list[int]) -> Tensor:
    """[1 + positions, vocabulary], at the last token. The first line is untouched."""
    lines, width = 1 + len(positions), len(tokens)
    paths = [list(range(line * width, (line + 1) * width)) for line in range(lines)]
    grid, slots = torch.tensor(tokens).repeat(lines, 1), [[line] for line in range(lines)]
    with _Copies(lines, width).hooked(runner, positions):
        return runner.logits(Batch(grid, None, paths, [path[-1] for path in paths], slots))


class _Copies:
    """The hooks of one pass. Only the first `_changed` lines can differ from line 0 so far."""

    def __init__(self, lines: int, width: int) -> None:
        self._grid, self._changed = (lines, width), 1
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
            values[line, :, inputs] = 0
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
