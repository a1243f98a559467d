"""A model as a sum of components: discovered from one trace, and proved by rebuilding its logits."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from rasteer.model.layout import Block, Layout, find_layout, unsupported
from rasteer.model.parts import (
    Norm,
    apply_in_fp32,
    bias_of,
    is_linear,
    is_norm,
    is_packed,
    matrix_of,
    probe_norm,
)
from rasteer.model.shape import Shape, site_name
from rasteer.model.tracing import TRACED_TOKENS, Call, trace


@dataclass(frozen=True)
class Site:
    """An output projection, whose input holds `count` heads or neurons of `width` values each.

    Its output passes through `norm`, if any, and is multiplied by `multiplier` on its way to the
    final norm. `place` is where its components lie in the flat vector.
    """

    kind: str
    layer: int
    path: str
    module: nn.Module
    count: int
    width: int
    place: slice
    dtype: torch.dtype
    norm: Norm | None = None
    multiplier: float = 1.0

    @property
    def name(self) -> str:
        return site_name(self.kind, self.layer)

    def directions(self) -> Tensor:
        """What each input writes to the stream, before the division by `norm`: [inputs, hidden], fp32."""
        matrix = matrix_of(self.module, self.count * self.width, self.dtype).float()
        if self.norm:
            matrix = self.norm.linear(matrix)
        return matrix if self.multiplier == 1 else matrix * self.multiplier

    def bias(self) -> Tensor:
        return bias_of(self.module, self.count * self.width, self.dtype)


@dataclass(frozen=True)
class Anatomy:
    """`trunk` maps tokens to normed hidden states; `skipped` says what cannot be scaled."""

    shape: Shape
    trunk: nn.Module
    layers: list[nn.Module]
    sites: list[Site]
    final_norm_module: nn.Module
    final_norm: Norm
    unembedding: nn.Module
    vocabulary: int
    dtype: torch.dtype
    logit_scale: float
    logit_cap: float | None
    skipped: list[str]

    def logits(self, hidden: Tensor) -> Tensor:
        """The model's own logits: [positions, hidden] -> [positions, vocabulary], in fp32."""
        logits = apply_in_fp32(self.unembedding, hidden)
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        return torch.tanh(logits / self.logit_cap) * self.logit_cap if self.logit_cap else logits

    def token_vectors(self) -> Tensor:
        """The unembedding's rows: [vocabulary, hidden], in its own dtype. It may be a view: never edit it."""
        return matrix_of(self.unembedding, self.shape.hidden, self.dtype).T


def sites_of(layout: Layout) -> list[Site]:
    """The sites alone, without norms or multipliers: enough to apply gains."""
    return [_site(layout.shape, block) for block in layout.blocks if block.kind != "other"]


def _site(shape: Shape, block: Block) -> Site:
    call, inputs = block.call, block.call.input
    assert inputs is not None
    place = shape.place(block.kind, block.layer)
    width = inputs.shape[-1] // block.count
    return Site(block.kind, block.layer, call.path, call.module, block.count, width, place, inputs.dtype)


def traced_layout(model: Any) -> tuple[list[Call], Layout]:
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise unsupported(model, "it has no language-model head; load it with AutoModelForCausalLM")
    if model.config.is_encoder_decoder:
        raise unsupported(model, "it is an encoder-decoder, and rasteer needs a decoder-only model")
    calls = trace(model)
    return calls, find_layout(model, calls)


@torch.no_grad()
def discover(model: Any) -> Anatomy:
    """Raise InputError, with the reason, unless embedding + heads + neurons + biases give the logits.

    Each layer is proved from its own input, and the logits from the model's own final stream. Along the
    whole chain, rounding in 16 bits would add up to as much as a real fault.
    """
    calls, layout = traced_layout(model)
    if not _flat(calls[-1].output).isfinite().all():
        raise unsupported(model, "its logits are not finite in this dtype; try --dtype float32")
    tolerance = _tolerance(model, calls)
    sites: list[Site] = []
    for index in range(layout.shape.layers):
        found, carried = _rebuild_layer(model, layout, index, calls, tolerance)
        sites = [replace(site, multiplier=site.multiplier * carried) for site in sites] + found
    final = _norm_fed_by(layout.layers[-1].output, calls[_index(calls, layout.layers[-1]) :])
    if final is None or final.input is None or final.output is None:
        raise unsupported(model, "no norm follows its last layer")
    head = next(call for call in reversed(calls) if call.module is model.get_output_embeddings())
    if head.input is None or head.input.shape[-1] != layout.shape.hidden:
        raise unsupported(model, "a further projection stands between its last layer and its logits")
    norm = probe_norm(final.module, final.input)
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    anatomy = Anatomy(
        shape=layout.shape,
        trunk=layout.trunk,
        layers=[call.module for call in layout.layers],
        sites=sites,
        final_norm_module=final.module,
        final_norm=norm,
        unembedding=head.module,
        vocabulary=_flat(head.output).shape[1],
        dtype=head.input.dtype,
        logit_scale=_logit_scale(head, calls[-1], cap),
        logit_cap=cap,
        skipped=_skipped(layout),
    )
    rebuilt = _flat(anatomy.logits(norm(_flat(final.input)).to(head.input)))
    error = _error(rebuilt - _flat(calls[-1].output), _flat(calls[-1].output))
    if not error <= tolerance:
        raise unsupported(
            model, f"its final norm and unembedding rebuild its logits only to within {error:.2%}"
        )
    return anatomy


def _flat(tensor: Tensor | None) -> Tensor:
    """[traced tokens, width], in fp32 on the CPU."""
    assert tensor is not None
    return tensor.reshape(TRACED_TOKENS, -1).float().cpu()


def _index(calls: list[Call], call: Call) -> int:
    return next(index for index, other in enumerate(calls) if other is call)


def _error(difference: Tensor, whole: Tensor) -> float:
    return float((difference.norm(dim=-1) / whole.norm(dim=-1).clamp_min(1e-12)).max())


def _tolerance(model: Any, calls: list[Call]) -> float:
    if any(is_packed(weight) for weight in model.parameters()):
        return 0.15  # 8-bit products round their inputs too.
    coarsest = max(torch.finfo(call.output.dtype).eps for call in calls if call.output is not None)
    return max(12 * coarsest, 2e-3)


def _norm_fed_by(tensor: Tensor | None, calls: list[Call]) -> Call | None:
    assert tensor is not None
    for call in calls:
        fits = is_norm(call.module) and call.input is not None and call.input.numel() == tensor.numel()
        if fits and torch.equal(_flat(call.input), _flat(tensor)):
            return call
    return None


def _rebuild_layer(
    model: Any, layout: Layout, index: int, calls: list[Call], tolerance: float
) -> tuple[list[Site], float]:
    """One layer's sites, and the factor on its input."""
    layer = layout.layers[index]
    inside = [call for call in calls if call.is_inside(layer.path)]
    blocks = [block for block in layout.blocks if block.layer == index]
    rebuilt = [_rebuild_block(layout.shape, block, inside) for block in blocks]
    output = _flat(layer.output)
    terms = [_flat(layer.input), *(written for _, written in rebuilt)]
    if not rebuilt or any(term.shape != output.shape for term in terms):
        raise unsupported(model, f"layer {index} does not add its sub-blocks to one residual stream")
    if index and not _error(terms[0] - _flat(layout.layers[index - 1].output), terms[0]) <= tolerance:
        raise unsupported(model, f"its residual stream changes between layers {index - 1} and {index}")
    parts = torch.stack(terms, dim=-1)
    multipliers = _multipliers(parts, output, tolerance)
    error = _error(parts @ multipliers - output, output)
    if not error <= tolerance:
        raise unsupported(
            model,
            f"layer {index} is not its input plus what its heads and neurons write (off by {error:.1%}), "
            "as when a norm acts on the residual stream itself",
        )
    carried, *factors = multipliers.tolist()
    pairs = zip(rebuilt, factors, strict=True)
    sites = [replace(site, multiplier=factor) for (site, _), factor in pairs if site]
    return sites, carried


def _rebuild_block(shape: Shape, block: Block, inside: list[Call]) -> tuple[Site | None, Tensor]:
    after = _norm_fed_by(block.call.output, inside[_index(inside, block.call) :])
    if not _flat(block.call.output).any():
        after = None  # Zeros equal any other zeros, so they show no connection.
    if block.kind == "other":
        return None, _flat((after or block.call).output)
    site = _site(shape, block)
    directions = site.directions()
    written = (_flat(block.call.input).to(directions.device) @ directions + site.bias()).cpu()
    if after is None or after.input is None:
        return site, written
    norm = probe_norm(after.module, after.input)
    return replace(site, norm=norm), norm(written)


def _multipliers(parts: Tensor, output: Tensor, tolerance: float) -> Tensor:
    """Each term's factor, as in Granite and Gemma 4. `parts` is [tokens, hidden, terms]."""
    ones = torch.ones(parts.shape[-1])
    system = parts.flatten(0, 1).double(), output.reshape(-1, 1).double()
    fitted = torch.linalg.lstsq(*system, driver="gelsd").solution[:, 0].float()
    plain, best = (_error(parts @ factors - output, output) for factors in (ones, fitted))
    # Rounding alone must not pass for a multiplier.
    return ones if plain <= max(2 * best, tolerance / 100) else fitted


def _logit_scale(head: Call, whole: Call, cap: float | None) -> float:
    """The factor between the unembedding's output and the logits, as in Cohere."""
    raw, logits = _flat(head.output).double(), _flat(whole.output).double()
    if raw.shape != logits.shape or torch.equal(raw, logits):
        return 1.0
    if cap:
        unsaturated = logits.abs() < 0.9 * cap
        raw, logits = raw[unsaturated], cap * torch.atanh(logits[unsaturated] / cap)
    scale = float((raw * logits).sum() / raw.square().sum())
    return 1.0 if abs(scale - 1) < 5e-3 else scale


def _skipped(layout: Layout) -> list[str]:
    calls = [block.call for block in layout.blocks if block.kind == "other"]
    others = Counter(
        c.path.rpartition(".")[2] if is_linear(c.module) else type(c.module).__name__ for c in calls
    )
    return [f"{name} in {count} of {layout.shape.layers} layers" for name, count in others.items()]
