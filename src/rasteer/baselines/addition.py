"""Contrastive activation addition: one vector, added to the residual stream after one layer."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rasteer.baselines.rival import NotApplicable, Rival, Setting
from rasteer.diagnosis.decisions import mistake
from rasteer.measure.examples import Example
from rasteer.measure.readout import read
from rasteer.methods.candidates import Brief, Candidate, interleaved
from rasteer.model.batching import Batch, Span
from rasteer.model.runner import Runner, Steer

_PAIRS = 64
_DEPTHS = (0.25, 0.5, 0.75, 1.0)
_STRENGTHS = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1.0, 2.0)
_MEASURED_AT = 1 / 8


class Addition(Rival):
    """The vector is the mean state on the right token less that on the model's wrong one, over failing rows.

    It is added at every position, as gains are: a deployed model is not told where an answer is due.
    """

    def propose(self, brief: Brief) -> list[Candidate]:
        last = self.bench.runner.shape.layers - 1
        layers = sorted({round(depth * last) for depth in _DEPTHS})
        probes = [_candidate(layer, _MEASURED_AT) for layer in layers]
        brief.measure(probes)
        return [
            probe if strength == _MEASURED_AT else _candidate(layer, strength, probe.kl)
            for layer, probe in zip(layers, probes, strict=True)
            for strength in _STRENGTHS
        ]

    def identity(self, setting: Setting) -> object:
        return "caa", self.bench.train_key, self.bench.seed, setting

    def size(self, setting: Setting) -> int:
        return self.bench.runner.shape.hidden

    def steer(self, setting: Setting) -> Steer:
        layer = int(setting["layer"])
        vector = setting["strength"] * self.vectors()[layer]
        return partial(_added, self.bench.runner.anatomy.layers[layer], vector)

    def vectors(self) -> Tensor:
        """[layers, hidden]"""
        return self.bench.ledger.stage("making", self.identity({}), self._contrast)

    def _contrast(self) -> Tensor:
        runner = self.bench.runner
        failing = interleaved(self.bench.failing(), self.bench.seed)[:_PAIRS]
        found = runner.map(failing, Example.spans, partial(_contrast_pairs, runner), "Finding mistakes")
        pairs = [pair for pair in found if pair]
        if not pairs:
            raise NotApplicable("The model gets every train row right, so there is nothing to contrast.")
        return torch.stack(runner.map(pairs, list, partial(_differences, runner), "Contrasting")).mean(0)


def _candidate(layer: int, strength: float, probe_kl: float = torch.inf) -> Candidate:
    setting = {"layer": layer, "strength": strength}
    return Candidate(f"layer {layer} × {strength:.2g}", setting, probe_kl * (strength / _MEASURED_AT) ** 2)


def _contrast_pairs(runner: Runner, examples: list[Example], batch: Batch) -> list[list[Span]]:
    """For each row, the text up to its mistake, ended by the right token and by the wrong one."""
    pairs = []
    readings = read(runner.encoder, examples, batch, runner.logits(batch))
    for example, own in zip(examples, readings, strict=True):
        wrong = mistake(own)
        before = example.context + example.answer.tokens[: own[0].slots.index(wrong.slot)] if wrong else ()
        tokens = (wrong.token, wrong.rivals[0]) if wrong and len(before) < runner.encoder.limit else ()
        pairs.append([Span((*before, token), len(before)) for token in tokens])
    return pairs


def _differences(runner: Runner, pairs: list[list[Span]], batch: Batch) -> list[Tensor]:
    """For each pair, right less wrong after every layer: [layers, hidden]."""
    states: list[Tensor] = []

    def keep(module: nn.Module, args: tuple, output: Any) -> None:
        stream = output if isinstance(output, Tensor) else output[0]
        states.append(stream.flatten(0, -2)[[path[-1] for path in batch.paths]].float().cpu())

    with ExitStack() as hooks:
        for layer in runner.anatomy.layers:
            hooks.enter_context(layer.register_forward_hook(keep))
        runner.hidden(batch)
    stacked = torch.stack(states, 1)
    return list(stacked[0::2] - stacked[1::2])


@contextmanager
def _added(layer: nn.Module, vector: Tensor) -> Iterator[None]:
    def add(module: nn.Module, args: tuple, output: Any) -> Any:
        if isinstance(output, Tensor):
            return output + vector.to(output)
        return (output[0] + vector.to(output[0]), *output[1:])

    with layer.register_forward_hook(add):
        yield
