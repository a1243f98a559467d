"""A model as a sum of components: discovered from one trace, and proved by rebuilding its logits."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from rasteer.errors import InputError
from rasteer.model.anatomy import parts
from rasteer.model.anatomy.layout import Block, Layout, find_layout, unsupported
from rasteer.model.anatomy.parts import Norm, bias_of, matrix_of, probe_norm
from rasteer.model.anatomy.shape import Shape, site_name
from rasteer.model.anatomy.tracing import TRACED_TOKENS, ModuleCall, trace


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
    """`trunk` maps tokens to normed hidden states; `skipped` says what cannot be scaled.

    If the model is not a sum of its components, `no_lens` says why, and its sites lack norms and multipliers.
    """

    shape: Shape
    trunk: nn.Module
    layers: list[nn.Module]
    sites: list[Site]
    unembedding: nn.Module
    vocabulary: int
    dtype: torch.dtype
    logit_scale: float
    logit_cap: float | None
    skipped: list[str]
    final: tuple[nn.Module, Norm] | None = None
    no_lens: str = ""

    @property
    def has_lens(self) -> bool:
        return self.final is not None

    @property
    def final_norm_module(self) -> nn.Module:
        return self._final()[0]

    @property
    def final_norm(self) -> Norm:
        return self._final()[1]

    def _final(self) -> tuple[nn.Module, Norm]:
        if self.final is None:
            raise InputError(
                f"The lens cannot read this model's heads and neurons: {self.no_lens}. diagnose, explain, "
                "sweep and the methods fit and rank need it. `rasteer repair --method adapt` does not."
            )
        return self.final

    def logits(self, hidden: Tensor) -> Tensor:
        """The model's own logits: [positions, hidden] -> [positions, vocabulary], in fp32."""
        logits = parts.apply_in_fp32(self.unembedding, hidden)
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


def traced_layout(model: Any) -> tuple[list[ModuleCall], Layout]:
    if not hasattr(model, "get_output_embeddings") or model.get_output_embeddings() is None:
        raise unsupported(model, "it has no language-model head; load it with AutoModelForCausalLM")
    if model.config.is_encoder_decoder:
        raise unsupported(model, "it is an encoder-decoder, and rasteer needs a decoder-only model")
    calls = trace(model)
    return calls, find_layout(model, calls)


class _NotASum(Exception):
    """The residual stream is not the sum of what the components write. The message says where."""


@torch.no_grad()
def discover(model: Any) -> Anatomy:
    """Raise InputError, with the reason, unless the trunk and the unembedding give the model's logits."""
    calls, layout = traced_layout(model)
    logits = _flat(calls[-1].output)
    if not logits.isfinite().all():
        raise unsupported(model, "its logits are not finite in this dtype; try --dtype float32")
    head = next(call for call in reversed(calls) if call.module is model.get_output_embeddings())
    states = next((call.output for call in calls if call.module is layout.trunk), None)
    if states is None or head.input is None or head.input.shape[-1] != layout.shape.hidden:
        raise unsupported(model, "a further projection stands between its last layer and its logits")
    cap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    anatomy = Anatomy(
        shape=layout.shape,
        trunk=layout.trunk,
        layers=[call.module for call in layout.layers],
        sites=sites_of(layout),
        unembedding=head.module,
        vocabulary=_flat(head.output).shape[1],
        dtype=head.input.dtype,
        logit_scale=_logit_scale(head, calls[-1], cap),
        logit_cap=cap,
        skipped=_skipped(layout),
    )
    tolerance = _tolerance(model, calls)

    def logit_error(normed: Tensor) -> float:
        return _error(_flat(anatomy.logits(normed.to(head.input))) - logits, logits)

    if not (error := logit_error(states)) <= tolerance:
        raise unsupported(model, f"its unembedding rebuilds its logits only to within {error:.2%}")
    try:
        sites = _rebuild_layers(layout, calls, tolerance)
        final = _norm_fed_by(layout.layers[-1].output, calls[calls.index(layout.layers[-1]) :])
        if final is None or final.input is None:
            raise _NotASum("no norm follows its last layer")
        norm = probe_norm(final.module, final.input)
        if not (error := logit_error(norm(_flat(final.input)))) <= tolerance:
            raise _NotASum(f"its final norm and unembedding rebuild its logits only to within {error:.2%}")
    except _NotASum as reason:
        return replace(anatomy, no_lens=str(reason))
    return replace(anatomy, sites=sites, final=(final.module, norm))


def _flat(tensor: Tensor | None) -> Tensor:
    """[traced tokens, width], in fp32 on the CPU."""
    assert tensor is not None
    return tensor.reshape(TRACED_TOKENS, -1).float().cpu()


def _error(difference: Tensor, whole: Tensor) -> float:
    return float((difference.norm(dim=-1) / whole.norm(dim=-1).clamp_min(1e-12)).max())


def _tolerance(model: Any, calls: list[ModuleCall]) -> float:
    if any(parts.is_packed(weight) for weight in model.parameters()):
        return 0.15  # 8-bit products round their inputs too.
    coarsest = max(torch.finfo(call.output.dtype).eps for call in calls if call.output is not None)
    return max(12 * coarsest, 2e-3)


def _norm_fed_by(tensor: Tensor | None, calls: list[ModuleCall]) -> ModuleCall | None:
    assert tensor is not None
    for call in calls:
        fits = parts.is_norm(call.module) and call.input is not None and call.input.numel() == tensor.numel()
        if fits and torch.equal(_flat(call.input), _flat(tensor)):
            return call
    return None


def _rebuild_layers(layout: Layout, calls: list[ModuleCall], tolerance: float) -> list[Site]:
    """Each layer is proved from its own input: over all of them, 16-bit rounding would look like a fault."""
    sites: list[Site] = []
    for index in range(layout.shape.layers):
        added, stream_factor = _rebuild_layer(layout, index, calls, tolerance)
        sites = [replace(site, multiplier=site.multiplier * stream_factor) for site in sites] + added
    return sites


def _rebuild_layer(
    layout: Layout, index: int, calls: list[ModuleCall], tolerance: float
) -> tuple[list[Site], float]:
    """One layer's sites, and the factor on its input."""
    layer = layout.layers[index]
    if layer.output is None or layer.output.numel() != TRACED_TOKENS * layout.shape.hidden:
        raise _NotASum(f"layer {index} keeps several residual streams")
    inside = [call for call in calls if call.is_inside(layer.path)]
    blocks = [block for block in layout.blocks if block.layer == index]
    rebuilt = [_rebuild_block(layout.shape, block, inside) for block in blocks]
    output = _flat(layer.output)
    terms = [_flat(layer.input), *(written for _, written in rebuilt)]
    if not rebuilt or any(term.shape != output.shape for term in terms):
        raise _NotASum(f"layer {index} does not add its sub-blocks to one residual stream")
    if index and not _error(terms[0] - _flat(layout.layers[index - 1].output), terms[0]) <= tolerance:
        raise _NotASum(f"its residual stream changes between layers {index - 1} and {index}")
    stacked = torch.stack(terms, dim=-1)
    multipliers = _multipliers(stacked, output, tolerance)
    error = _error(stacked @ multipliers - output, output)
    if not error <= tolerance:
        raise _NotASum(
            f"layer {index} is not its input plus what its heads and neurons write (off by {error:.1%}), "
            "as when a norm acts on the residual stream itself"
        )
    stream_factor, *factors = multipliers.tolist()
    pairs = zip(rebuilt, factors, strict=True)
    sites = [replace(site, multiplier=factor) for (site, _), factor in pairs if site]
    return sites, stream_factor


def _rebuild_block(shape: Shape, block: Block, inside: list[ModuleCall]) -> tuple[Site | None, Tensor]:
    after = _norm_fed_by(block.call.output, inside[inside.index(block.call) :])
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


def _multipliers(terms: Tensor, output: Tensor, tolerance: float) -> Tensor:
    """Each term's factor, as in Granite and Gemma 4. `terms` is [tokens, hidden, terms]."""
    ones = torch.ones(terms.shape[-1])
    system = terms.flatten(0, 1).double(), output.reshape(-1, 1).double()
    fitted = torch.linalg.lstsq(*system, driver="gelsd").solution[:, 0].float()
    plain, best = (_error(terms @ factors - output, output) for factors in (ones, fitted))
    # Rounding alone must not pass for a multiplier.
    return ones if plain <= max(2 * best, tolerance / 100) else fitted


def _logit_scale(head: ModuleCall, whole: ModuleCall, cap: float | None) -> float:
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
    others: Counter[str] = Counter()
    for call in (block.call for block in layout.blocks if block.kind == "other"):
        is_bare = parts.is_linear(call.module)
        others[call.path.rpartition(".")[2] if is_bare else type(call.module).__name__] += 1
    return [f"{name} in {count} of {layout.shape.layers} layers" for name, count in others.items()]
