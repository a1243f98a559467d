"""A model that is ready for work, and its batched forward passes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from traceback import clear_frames
from typing import Any, TypeVar

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor

from rasteer import workers
from rasteer.errors import RasteerError, log
from rasteer.model.anatomy import discover
from rasteer.model.batching import Batch, Span, lay_out
from rasteer.model.encoding import Encoder
from rasteer.model.gains import Gains, scaled, to_vector
from rasteer.model.grouping import Group, group, shared_prefixes
from rasteer.model.identity import weights_digest
from rasteer.model.kv_cache import HeldPrefix, KeysValues, PrefixCache, RecordingCache, length_of
from rasteer.model.memory import (
    REMEDY,
    checkpointed,
    free_bytes,
    gpu_batch_tokens,
    is_out_of_memory,
    kept_bytes,
)
from rasteer.model.parts import device_of
from rasteer.model.probes import check_causal, takes_prefix_cache, widest_tree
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
        # Without checkpointing, autograd would hold on to every offloaded weight that a pass has fetched.
        self.always_checkpoints = any(weight.is_meta for weight in model.parameters())
        self._held = HeldPrefix()
        check_causal(model, self._read, self.anatomy.dtype)
        self.widest = widest_tree(model, self._read, self.anatomy, self.encoder.limit)
        self.caches_prefix = takes_prefix_cache(model, self._read, self.anatomy.dtype, self.widest)

    def _automatic_batch(self) -> int:
        if self.device.type != "cuda":
            return 1024  # Larger batches fall out of the processor's cache, and run no faster.
        return gpu_batch_tokens(self.model, self.anatomy, free_bytes(self.device))

    @property
    def reads(self) -> int:
        """About how many positions of a batch may be unembedded."""
        return max(16, self.batch_tokens * 16384 // max(self.encoder.size, 16384))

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

    def steady(self, setting: object = None) -> AbstractContextManager[None]:
        """Promise that nothing steers the model anew in this block, so that a shared prefix runs only once.

        Blocks that name an equal `setting` share it too.
        """
        return self._held.within(setting)

    def prefix_of(self, batch: Batch) -> KeysValues:
        """Under the model as it is now steered. Gradients flow through it."""
        may_hold = self._held.current is not None and not torch.is_grad_enabled()
        if not batch.prefix:
            return {}
        if may_hold and (held := self._held.get(batch.prefix)):
            return held
        self._held.put((), {})
        cache = RecordingCache({})
        with self._saving_memory(batch):
            tokens = torch.tensor([batch.prefix], device=self.device)
            self.anatomy.trunk(input_ids=tokens, past_key_values=cache, use_cache=True)
        if may_hold:
            self._held.put(batch.prefix, cache.own)
        return cache.own

    def hidden(self, batch: Batch, cache: PrefixCache | None = None) -> Tensor:
        """The normed last hidden state at the batch's wanted places: [wanted, hidden].

        Hooks see one pass over the prefix and one over the grid, unless `cache` holds the prefix already.
        """
        if cache is None and batch.prefix:
            cache = PrefixCache(self.prefix_of(batch))
        with self._saving_memory(batch):
            if batch.depths is None:
                tokens = batch.tokens.to(self.device)
                states = self._trunk(cache, input_ids=tokens, attention_mask=torch.ones_like(tokens))
            else:
                states = self.masked(batch.tokens, len(batch.prefix) + batch.depths, batch.visible(), cache)
        return states.flatten(0, 1)[batch.wanted]

    def masked(self, tokens: Tensor, positions: Tensor, visible: Tensor, cache: PrefixCache | None) -> Tensor:
        """[lines, width] -> [lines, width, hidden]. `visible` [lines, 1, width, keys] omits the prefix."""
        dtype, prefix = self.anatomy.dtype, 0 if cache is None else length_of(cache.prefix)
        mask = torch.zeros(*visible.shape[:3], prefix + visible.shape[3], dtype=dtype, device=self.device)
        mask[..., prefix:].masked_fill_(~visible.to(self.device), torch.finfo(dtype).min)
        return self._trunk(
            cache,
            input_ids=tokens.to(self.device),
            position_ids=positions.to(self.device),
            attention_mask=mask,
        )

    def _trunk(self, cache: PrefixCache | None, **inputs: Tensor) -> Tensor:
        caching = {"use_cache": False} if cache is None else {"use_cache": True, "past_key_values": cache}
        states = self.anatomy.trunk(**inputs, **caching)[0]
        return states.to(device_of(self.anatomy.unembedding), self.anatomy.dtype)

    def _saving_memory(self, batch: Batch) -> AbstractContextManager[None]:
        if not torch.is_grad_enabled():
            return nullcontext()
        is_short = self.always_checkpoints or 2 * batch.size * kept_bytes(self.anatomy) > free_bytes(
            self.device
        )
        return checkpointed(self.anatomy.layers) if is_short else nullcontext()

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
        waiting = list(self._groups(laid))[::-1]
        with progress(label, len(items)) as advance:
            while waiting:
                indices, prefix = waiting.pop()
                batch = lay_out([span for index in indices for span in laid[index]], self.widest, prefix)
                try:
                    with torch.no_grad():
                        result = work([items[index] for index in indices], batch)
                except (RuntimeError, MemoryError) as error:
                    self.shrink(error, len(indices))
                    halves = indices[len(indices) // 2 :], indices[: len(indices) // 2]
                    waiting += [Group(half, prefix) for half in halves if half]
                    continue
                yield indices, result
                advance(len(indices))

    def _groups(self, laid: list[Sequence[Span]]) -> Iterator[Group]:
        for indices, prefix in shared_prefixes(laid, self.widest if self.caches_prefix else 0):
            for own in group([laid[index] for index in indices], self.batch_tokens, self.reads, self.widest):
                yield Group([indices[at] for at in own], prefix)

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
        """If `error` means that memory ran out, halve the batch, or checkpoint a lone item; else raise."""
        if not is_out_of_memory(error):
            raise error
        if items == 1 and self.always_checkpoints:
            raise RasteerError(f"Out of memory on a single row. {REMEDY}") from error
        if items == 1:
            self.always_checkpoints = True
        else:
            self.batch_tokens = max(16, self.batch_tokens // 2)
        log.debug("Out of memory with %d items: batches now hold %d tokens.", items, self.batch_tokens)
        # Its frames hold the failed pass's tensors.
        clear_frames(error.__traceback__)
        self._held.put((), {})
        clear_device_cache(garbage_collection=True)

    @torch.no_grad()
    def _read(self, spans: list[Span], widest: int, prefix: int = 0) -> Tensor:
        batch = lay_out(spans, widest, prefix)
        return self.hidden(batch)[batch.all_slots].float()
