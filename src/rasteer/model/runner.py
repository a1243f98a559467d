"""A model that is ready for work, and its batched forward passes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, TypeVar

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor

from rasteer import workers
from rasteer.errors import RasteerError, log
from rasteer.model.anatomy import discover
from rasteer.model.batching import Batch, Span, group, lay_out
from rasteer.model.encoding import Encoder
from rasteer.model.gains import Gains, scaled, to_vector
from rasteer.model.identity import weights_digest
from rasteer.model.layout import unsupported
from rasteer.model.parts import device_of
from rasteer.model.tracing import probe_tokens
from rasteer.progress import progress
from rasteer.storage import digest

T = TypeVar("T")
R = TypeVar("R")
# Changes the model for the length of a `with` block: a patch, or a baseline.
Steer = Callable[[], AbstractContextManager]


class Runner:
    """Use it inside `parts.frozen(model)`."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        name: str = "",
        bos: bool = False,
        batch_tokens: int | None = None,
        template_settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = model
        self.name = name or model.name_or_path or type(model).__name__
        # Known only to whoever loaded the model.
        self.revision: str | None = None
        self.anatomy = discover(model)
        self.shape = self.anatomy.shape
        self.encoder = Encoder(tokenizer, model, bos, template_settings)
        self.device = device_of(model.get_input_embeddings())
        self.batch_tokens = batch_tokens or self._automatic_batch()
        self._check_causal()
        self.widest = self._widest_tree()

    def _automatic_batch(self) -> int:
        if self.device.type != "cuda":
            return 1024  # Larger batches fall out of the processor's cache, and run no faster.
        # A backward pass keeps about this much for each token; it may use a quarter of the weights' memory.
        kept = 8 * sum(self.shape.neurons) + 40 * self.shape.hidden * self.shape.layers
        weights = sum(weight.numel() * weight.element_size() for weight in self.model.parameters())
        room = min(torch.cuda.mem_get_info(self.device)[0] // 2, max(weights // 4, 2**31))
        return max(256, min(16384, room // kept))

    @cached_property
    def key(self) -> str:
        """Covers all that cached results depend on. The probe notices hooks that steer the model."""
        probe = self._read([Span(tuple(probe_tokens(self.model).tolist()), 0)], 0)
        tokenizer = self.encoder.tokenizer
        return digest(
            weights_digest(self.model),
            [f"{value:.3g}" for value in probe[-1, :8].tolist()],
            sorted(tokenizer.get_vocab().items()),
            getattr(tokenizer, "chat_template", None),
            self.encoder.template_settings,
            self.encoder.encode("a"),
            sorted(self.encoder.ends),
            self.device.type,
            *self._steering(),
        )

    def _steering(self) -> list[str]:
        """What any hooks do: a patch's gains exactly, and other hooks by their effect on many tokens."""
        hooks = [
            h
            for m in self.model.modules()
            for h in (*m._forward_pre_hooks.values(), *m._forward_hooks.values())
        ]
        if not hooks:
            return []
        gains = [
            value.tolist()
            for hook in hooks
            for value in getattr(hook, "args", ())
            if isinstance(value, Tensor)
        ]
        tokens = probe_tokens(self.model, min(128, self.encoder.limit)).tolist()
        return [digest(gains, self._read([Span(tuple(tokens), 0)], 0).sum(0).tolist())]

    def scaled(self, gains: Gains | None) -> AbstractContextManager[None]:
        return scaled(self.anatomy.sites, to_vector(self.shape, gains or {}))

    def steer(self, gains: Gains) -> Steer:
        return lambda: self.scaled(gains)

    def hidden(self, batch: Batch) -> Tensor:
        """The normed last hidden state at the batch's wanted places: [wanted, hidden]."""
        inputs = {"input_ids": batch.tokens.to(self.device)}
        if batch.depths is not None:
            blocked = torch.finfo(self.anatomy.dtype).min
            mask = torch.where(batch.visible().to(self.device), 0.0, blocked).to(self.anatomy.dtype)
            inputs |= {"attention_mask": mask, "position_ids": batch.depths.to(self.device)}
        else:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        states = self.anatomy.trunk(**inputs, use_cache=False)[0].flatten(0, 1)
        return states[batch.wanted].to(device_of(self.anatomy.unembedding), self.anatomy.dtype)

    def logits(self, batch: Batch) -> Tensor:
        """[wanted, vocabulary], in fp32."""
        return self.anatomy.logits(self.hidden(batch))

    def batches(
        self,
        items: Sequence[T],
        spans: Callable[[T], Sequence[Span]],
        work: Callable[[list[T], Batch], R],
        label: str,
    ) -> Iterator[tuple[list[int], R]]:
        """Yield (indices, work(those items, their batch)) until all are done.

        `work` runs without gradients. It is called again on fewer items when memory runs out, so it
        must change nothing.
        """
        laid = [spans(item) for item in items]
        reads = max(16, self.batch_tokens * 16384 // max(self.encoder.size, 16384))
        waiting = list(group(laid, self.batch_tokens, reads, self.widest))[::-1]
        with progress(label, len(items)) as advance:
            while waiting:
                indices = waiting.pop()
                batch = lay_out([span for index in indices for span in laid[index]], self.widest)
                try:
                    with torch.no_grad():
                        result = work([items[index] for index in indices], batch)
                except (RuntimeError, MemoryError) as error:
                    self.shrink(error, len(indices))
                    waiting += [indices[len(indices) // 2 :], indices[: len(indices) // 2]]
                    continue
                yield indices, result
                advance(len(indices))

    def map(
        self,
        items: Sequence[T],
        spans: Callable[[T], Sequence[Span]],
        work: Callable[[list[T], Batch], Sequence[R]],
        label: str,
    ) -> list[R]:
        """One result for each item, in order, with the work shared between processes."""
        results: dict[int, R] = {}
        for indices, found in self.batches(workers.share(items), spans, work, label):
            results.update(zip(indices, found, strict=True))
        return workers.joined([results[index] for index in range(len(results))])

    def shrink(self, error: Exception, items: int) -> None:
        """Halve the batch size if `error` means that memory ran out; otherwise raise it."""
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or should_reduce_batch_size(error)):
            raise error
        if items == 1:
            raise RasteerError(
                "Out of memory on a single row. Try --dtype bfloat16, --quantize 4bit or shorter prompts."
            ) from error
        self.batch_tokens = max(16, self.batch_tokens // 2)
        log.debug("Out of memory: batches now hold %d tokens.", self.batch_tokens)
        clear_device_cache(garbage_collection=True)

    @torch.no_grad()
    def _read(self, spans: list[Span], widest: int) -> Tensor:
        batch = lay_out(spans, widest)
        return self.hidden(batch)[[slot for slots in batch.slots for slot in slots]].float()

    def _agree(self, ours: Tensor, plain: Tensor) -> bool:
        tolerance = max(1e-4, 4 * torch.finfo(self.anatomy.dtype).eps)
        return bool((ours - plain).norm() <= tolerance * plain.norm())

    def _check_causal(self) -> None:
        a, b, c, d = probe_tokens(self.model, 4).tolist()
        states = self._read([Span((a, b, c), 0), Span((a, b, d), 0)], 0)
        if not self._agree(states[:2], states[3:5]):
            raise unsupported(self.model, "its tokens see later ones, so it is not a causal language model")

    def _widest_tree(self) -> int:
        """How wide a prefix tree may be, or 0 if trees change this model's output."""
        if any(weight.dim() > 2 and "conv" in name for name, weight in self.anatomy.trunk.named_parameters()):
            return 0  # Convolutions and recurrences read their neighbours whatever the mask says.
        config = self.model.config.get_text_config()
        if getattr(config, "alibi", False) or getattr(config, "attn_config", None):
            return 0  # ALiBi measures distance along the line, too faintly for a 16-bit probe to notice.
        names = "sliding_window", "window_size", "attention_chunk_size", "original_max_position_embeddings"
        windows = [
            size for name in names if isinstance(size := getattr(config, name, None), int) and size > 0
        ]
        widest = min(self.encoder.limit, 8192, *windows)
        tokens = probe_tokens(self.model, 12).tolist()
        spans = [Span((*tokens[:2], *tokens[start : start + 4]), 2) for start in (2, 5, 8)]
        try:
            return widest if self._agree(self._read(spans, widest), self._read(spans, 0)) else 0
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
            log.debug("This model takes no tree masks (%s), so prefixes are not shared.", error)
            return 0
