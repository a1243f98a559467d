"""Putting a peft adapter on its base, merging it, and proving the result against peft's unmerged model."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rasteer.errors import InputError
from rasteer.model.anatomy.tracing import probe_tokens
from rasteer.model.loading.adapter_folder import AdapterFolder
from rasteer.model.loading.identity import ADAPTER_ATTRIBUTE, is_wrapper

# How far merging may move the logits, as a share of their spread.
_TOLERANCE = 1e-3


def with_adapter(model: Any, adapter: AdapterFolder) -> Any:
    """The model with the adapter: merged into fp32 weights, and otherwise in modules of its own.

    Narrower weights would round much of an adapter away. In bfloat16, a change of 1e-4 is a third wrong.
    """
    can_merge = model.dtype.itemsize >= 4 and not getattr(model, "is_quantized", False)
    wrapped = attached(model, adapter)
    model = _merged(wrapped, adapter) if can_merge else wrapped.get_base_model()
    setattr(model, ADAPTER_ATTRIBUTE, adapter)
    return model.eval()


def attached(model: Any, adapter: AdapterFolder) -> Any:
    """peft's wrapper of `model`, whose modules are changed in place."""
    import peft  # It takes a second, which only an adapter should cost.

    _resize_vocabulary(model, adapter)
    with _explained(f"The adapter {adapter.folder} is damaged, or does not fit its base, {adapter.base}"):
        renamings = _duplicate_keys(model, adapter) | getattr(model, "_checkpoint_conversion_mapping", {})
        return peft.PeftModel.from_pretrained(
            model,
            str(adapter.folder),
            torch_device="cpu",
            strict_adapter_check="error",
            key_mapping=renamings,
        )


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            # peft warns that merging into tied weights goes wrong, and `_untie` prevents that.
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")
            yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{failure}: {' '.join(str(error).split()):.300}") from error


def _duplicate_keys(model: Any, adapter: AdapterFolder) -> dict[str, str]:
    """Renamings of the second copies that an adapter's file may hold, which a strict load would refuse."""
    # With a resized vocabulary, peft writes each of the `modules_to_save` under two names.
    renamings = {r"\.modules_to_save\.(?=\w+$)": "."}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    paths = {module: path for path, module in model.named_modules()}
    trained = str(adapter.settings.get("trainable_token_indices"))
    if head.weight is embedding.weight and paths[head] not in trained:
        # It also writes a tied head's trained tokens, which are the embedding's.
        renamings[rf"^{paths[head]}(?=\.token_adapter\.trainable_tokens_delta$)"] = paths[embedding]
    if hasattr(model.base_model, "language_model"):
        # An export names its tensors for a multimodal model's text-only class too.
        renamings[r"^model\.layers\."] = "model.language_model.layers."
    return renamings


@torch.no_grad()
def _resize_vocabulary(model: Any, adapter: AdapterFolder) -> None:
    """To the size in training, which may be above or below both the base's and the tokenizer's."""
    rows = len(model.get_input_embeddings().weight)
    trained_rows = _saved_rows(model, adapter.tensors()) or max(rows, adapter.last_trained_token + 1)
    if trained_rows == rows:
        return
    model.resize_token_embeddings(trained_rows, mean_resizing=False)
    # A row that the adapter did not save would be random, and differ from one load to the next.
    for module in (model.get_input_embeddings(), model.get_output_embeddings()):
        module.weight[rows:] = module.weight[:rows].mean(0)


def _saved_rows(model: Any, tensors: Mapping[str, Tensor]) -> int | None:
    """The vocabulary's size, if a tensor of the embedding or the output head shows it."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    names = {path.rpartition(".")[2] for path, module in model.named_modules() if module in ends}
    for key, tensor in tensors.items():
        parts = key.split(".")
        if names.isdisjoint(parts) or tensor.dim() != 2:
            continue
        if parts[-1] == "lora_embedding_A":
            return tensor.shape[1]
        if parts[-1] == "weight" and parts[-2] != "lora_A":
            return tensor.shape[0]
    return None


@torch.no_grad()
def _merged(wrapped: Any, adapter: AdapterFolder) -> Any:
    model = wrapped.get_base_model()
    tokens = probe_tokens(model)
    tokens[-1] = len(model.get_input_embeddings().weight) - 1  # Added tokens come last.
    expected = _centred_logits(wrapped, tokens)
    _untie(model)
    with _explained(f"peft cannot merge the adapter {adapter.folder} into its base"):
        model = wrapped.merge_and_unload()
    error = float((_centred_logits(model, tokens) - expected).norm() / expected.norm())
    if not error <= _TOLERANCE:
        raise InputError(
            f"Merging the adapter {adapter.folder} moves its logits by {error:.1%} from those of peft's "
            "unmerged model, so rasteer would work on another model than yours. "
            "Merge it yourself, and give the merged model."
        )
    return model


def _centred_logits(model: Any, tokens: Tensor) -> Tensor:
    """[tokens] -> [tokens, vocabulary]"""
    logits = model(input_ids=tokens[None], use_cache=False).logits[0].float()
    return logits - logits.mean(-1, keepdim=True)


def _untie(model: Any) -> None:
    """An adapter on the embedding or the output head acts on that one alone, even if they share a weight."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not (is_wrapper(embedding) or is_wrapper(head)):
        return
    shared = set(embedding.parameters())
    for module in head.modules():
        if isinstance(module, nn.Linear) and module.weight in shared:
            module.weight = nn.Parameter(module.weight.clone(), requires_grad=False)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
