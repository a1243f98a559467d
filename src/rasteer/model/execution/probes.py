"""Which shortcuts leave a model's output as it is, found by trying each against plain passes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rasteer.errors import log
from rasteer.model.anatomy.layout import unsupported
from rasteer.model.anatomy.tracing import probe_tokens
from rasteer.model.execution.attention import configured, takes_masks
from rasteer.model.execution.batching import Span, lay_out
from rasteer.model.execution.decoding import Decoder
from rasteer.model.execution.passes import Passes

# A mask takes the square of this in memory.
_LONGEST_MASKED = 8192
# Past these lengths a model attends or rotates in ways that our masks and positions do not repeat.
_LENGTH_SETTINGS = "window_size", "attention_chunk_size", "original_max_position_embeddings"
_PREFIX, _PROBE_WINDOW = 2, 3
# A shortcut may move the states by this many times what rounding does, within these shares of their norm.
# In bf16, rounding moves those of small real models by 1% to 4%, and a wrong mask or position by over five
# times as much.
_ROUNDING_MULTIPLE, _LEAST_TOLERANCE, _MOST_TOLERANCE = 2.5, 1e-4, 0.15

# Whether a named shortcut, which is run by the last argument, gives the plain states.
Agrees = Callable[[str, Tensor, Callable[[], Tensor]], bool]


@torch.no_grad()
def enable_shortcuts(passes: Passes, limit: int) -> None:
    """Refuse a model that is not causal, and turn on what it allows. `limit` is the length of its context."""
    tokens = probe_tokens(passes.model, 14).tolist()
    spans = [Span((*tokens[:_PREFIX], *tokens[start : start + 4]), 0) for start in (2, 6, 10)]
    plain = read_states(passes, spans, 0).unflatten(0, (len(spans), -1))
    tolerance = _tolerance(passes, spans, plain)
    agrees = partial(_agrees, tolerance)
    if not _distance(plain[0, :_PREFIX], plain[1, :_PREFIX]) <= tolerance:
        raise unsupported(passes.model, "its tokens see later ones, so it is not a causal language model")
    config = passes.config
    # ALiBi measures distance along the line, too faintly for a 16-bit probe to notice.
    if not takes_masks(config) or getattr(config, "alibi", False) or getattr(config, "attn_config", None):
        return
    spans, plain = [Span(span.tokens, _PREFIX) for span in spans], plain[:, _PREFIX:]
    longest = min(limit, _LONGEST_MASKED, *(_length(passes, name) or limit for name in _LENGTH_SETTINGS))
    window = _length(passes, "sliding_window") or longest
    # Convolutions and recurrences read their neighbours whatever the mask says.
    weights = passes.anatomy.trunk.named_parameters()
    has_trees = not any(weight.dim() > 2 and "conv" in name for name, weight in weights) and agrees(
        "prefix trees", plain, lambda: read_states(passes, spans, longest)
    )
    passes.widest = longest if has_trees else 0
    caches_prefix = agrees(
        "cached prefixes", plain, lambda: read_states(passes, spans, passes.widest, _PREFIX)
    )
    if window < longest and (has_trees or caches_prefix):
        if _applies_window(passes, agrees, spans, _PREFIX if caches_prefix else 0):
            passes.window = window
        else:
            longest = window
    passes.longest, passes.widest, passes.caches_prefix = longest, min(passes.widest, longest), caches_prefix
    if caches_prefix:
        _enable_decoding(passes, agrees, spans, plain)


@torch.no_grad()
def read_states(passes: Passes, spans: list[Span], widest: int, prefix: int = 0) -> Tensor:
    """Every span's wanted states in turn: [positions, hidden], in fp32."""
    batch = lay_out(spans, widest, prefix)
    return passes.hidden(batch)[batch.all_slots].float()


def _length(passes: Passes, name: str) -> int | None:
    size = getattr(passes.config, name, None)
    return size if isinstance(size, int) and size > 0 else None


def _applies_window(passes: Passes, agrees: Agrees, spans: list[Span], prefix: int) -> bool:
    """The window is narrowed for the probe, since passes beyond a real one would take minutes on a CPU."""
    with configured(passes.config, "sliding_window", _PROBE_WINDOW):
        passes.window, plain = _PROBE_WINDOW, read_states(passes, spans, 0)
        is_applied = agrees(
            "windowed masks", plain, lambda: read_states(passes, spans, passes.widest, prefix)
        )
    passes.window = None
    return is_applied


def _enable_decoding(passes: Passes, agrees: Agrees, spans: list[Span], plain: Tensor) -> None:
    """`plain` is [spans, tokens after the prefix, hidden]. Prompts of two lengths take one step each."""
    lengths = [2, 3, 3]
    prompts = [span.tokens[: _PREFIX + length] for span, length in zip(spans, lengths, strict=True)]
    following = [span.tokens[len(prompt)] for span, prompt in zip(spans, prompts, strict=True)]

    def decoded() -> Tensor:
        decoder = Decoder(passes, prompts, _PREFIX, passes.longest)
        decoder.step(following)
        passes.cache_bytes = decoder.cache_bytes
        return decoder.states.float()

    expected = plain[range(len(spans)), lengths]
    passes.attends_after_prefix = True
    passes.attends_after_prefix = agrees("shared keys in decoding", expected, decoded)
    passes.decodes = passes.attends_after_prefix or agrees("batched decoding caches", expected, decoded)


def _tolerance(passes: Passes, spans: list[Span], plain: Tensor) -> float:
    """A GPU rounds differently for each shape of batch, and models differ in how far they amplify that.

    Moving the embeddings by one rounding step changes every later rounding, and nothing else of note.
    """
    step = torch.finfo(passes.anatomy.dtype).eps
    embedding = passes.model.get_input_embeddings()
    with embedding.register_forward_hook(lambda module, args, output: output * (1 + step)):
        rounding = _distance(read_states(passes, spans, 0).view_as(plain), plain)
    return min(_MOST_TOLERANCE, max(_LEAST_TOLERANCE, _ROUNDING_MULTIPLE * rounding))


def _agrees(tolerance: float, shortcut: str, plain: Tensor, run: Callable[[], Tensor]) -> bool:
    try:
        distance = _distance(run().view_as(plain), plain)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError) as error:
        cause = str(error).partition("\n")[0]
    else:
        if distance <= tolerance:
            return True
        cause = f"they move its states by {distance:.2%}, and rounding explains {tolerance:.2%}"
    log.info("This model runs without %s, which is slower and gives the same results (%s).", shortcut, cause)
    return False


def _distance(ours: Tensor, plain: Tensor) -> float:
    return float((ours - plain).norm() / plain.norm())
