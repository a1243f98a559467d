"""A GGUF file's settings as a transformers config, read as llama.cpp reads them. No torch.

transformers takes a file's sizes and drops most else, such as how positions are scaled. Here every
setting is applied, or known to be harmless, or else the file is refused.
"""

import math
from collections.abc import Mapping
from typing import Any

from rasteer.errors import InputError

# Those whose tensors transformers unpacks rightly, by llama.cpp's names.
ARCHITECTURES = (
    *("bloom", "falcon", "gemma2", "gemma3", "gpt2", "lfm2", "llama", "minimax-m2", "nemotron", "phi3"),
    *("qwen2", "qwen2moe", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "stablelm", "starcoder2"),
)
_WITHOUT_ROPE = ("bloom", "gpt2")
# transformers rotates the whole head in any other, whatever the config says.
_PARTIAL_ROPE = ("minimax-m2", "nemotron", "phi3", "qwen35", "qwen35moe", "stablelm")
_MIXTURES = ("minimax-m2", "qwen2moe", "qwen3moe", "qwen35moe")
# llama.cpp knows a Gemma of 27B by its layers, and scales its attention by hidden size / heads.
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}

# A divisor for each rotary frequency: for every context (Llama 3), or for short and long ones (Phi).
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")

_CONFIG_NAMES = {
    "attention.key_length": "head_dim",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
# Read here or by transformers, or without effect on a language model's logits.
_KNOWN = {
    *_CONFIG_NAMES,
    *("block_count", "context_length", "embedding_length", "feed_forward_length", "vocab_size"),
    *("attention.head_count", "attention.head_count_kv", "attention.value_length"),
    *("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon", "use_parallel_residual"),
    *("attention.sliding_window", "attention.sliding_window_pattern"),
    *("attention.recurrent_layers", "full_attention_interval", "nextn_predict_layers"),
    *("rope.freq_base", "rope.freq_base_swa", "rope.dimension_count", "rope.dimension_sections"),
    *("rope.scale_linear", "rope.scaling.type", "rope.scaling.factor", "rope.scaling.attn_factor"),
    *("rope.scaling.original_context_length", "rope.scaling.finetuned"),
    *("pooling_type", "tensor_data_layout"),
}
_KNOWN_GROUPS = ("ssm.", "shortconv.", "vision.", "mm.")
_KNOWN_OF_MIXTURES = {"expert_count", "expert_used_count", "expert_gating_func"}
_KNOWN_OF_GEMMA = {"attn_logit_softcapping", "final_logit_softcapping"}
# Any other setting must have no effect: it has this value, or else 0.
_NEUTRAL = {
    "attention.causal": True,
    "rope.scaling.yarn_attn_factor": 1,
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_truncate": True,
}


def refusal(file: str, reason: str) -> InputError:
    return InputError(
        f"rasteer cannot work on the GGUF file {file}: {reason}. Give the Hugging Face model that it was "
        "made from, and export the repair with --format gguf-lora or gguf."
    )


class Settings:
    """`values` holds the file's keys for its architecture, without that prefix."""

    def __init__(self, file: str, metadata: Mapping[str, Any]) -> None:
        self.file = file
        self.architecture: str = metadata["general.architecture"]
        prefix = f"{self.architecture}."
        self.values = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}

    def check(self) -> None:
        if self.architecture not in ARCHITECTURES:
            raise refusal(self.file, f"transformers cannot read its architecture, {self.architecture}")
        known = _KNOWN | (_KNOWN_OF_MIXTURES if self.architecture in _MIXTURES else set())
        known |= _KNOWN_OF_GEMMA if self.architecture in _LAYERS_OF_27B else set()
        for key, value in self.values.items():
            if key not in known and not key.startswith(_KNOWN_GROUPS) and value != _NEUTRAL.get(key, 0):
                raise self._unapplied(key)
        for key in ("block_count", "embedding_length", "attention.head_count"):
            if not isinstance(self.values.get(key), int) or self.values[key] < 1:
                raise refusal(self.file, f"it gives no count as {self.architecture}.{key}")

    def config_fields(
        self, fields: Mapping[str, Any], tensors: tuple[str, ...], divisors: Mapping[str, list[float]]
    ) -> dict[str, Any]:
        """transformers' own `fields`, corrected. `divisors` holds those ROPE_TENSORS that the file has."""
        renamed = {name: self.values[key] for key, name in _CONFIG_NAMES.items() if key in self.values}
        config = {key: value for key, value in fields.items() if key != "rope_theta"} | renamed
        if self.architecture not in _WITHOUT_ROPE:
            config["rope_parameters"] = config.get("rope_parameters", {}) | self._rope(divisors)
            if "original_max_position_embeddings" in config["rope_parameters"]:
                # Phi reads it from here, and prefers it.
                config["original_max_position_embeddings"] = self._original_context
        return config | self._family_fields(config, tensors)

    def _family_fields(self, config: Mapping[str, Any], tensors: tuple[str, ...]) -> dict[str, Any]:
        match self.architecture:
            case "llama":
                biases = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
                # transformers takes a file named "mistral" for one, but llama.cpp gives it no window.
                return {"model_type": "llama"} | {name: bias in tensors for name, bias in biases.items()}
            case "gemma2" | "gemma3":
                return self._gemma(config["rope_parameters"])
            case "gpt2":
                return {"n_positions": self._context, "n_inner": self.values.get("feed_forward_length")}
            case "qwen35" | "qwen35moe" if "attention.recurrent_layers" in self.values:
                recurrent = self.values["attention.recurrent_layers"][: config["num_hidden_layers"]]
                kinds = ["linear_attention" if flag else "full_attention" for flag in recurrent]
                return {"layer_types": kinds}
        return {}

    def _gemma(self, rope: Mapping[str, Any]) -> dict[str, Any]:
        values, is_third = self.values, self.architecture == "gemma3"
        layers = values["block_count"]
        window = values.get("attention.sliding_window", 0 if is_third else 4096)
        sliding = values.get("attention.sliding_window_pattern", 6 if is_third else 2)
        if isinstance(sliding, int):
            sliding = [not sliding or (layer + 1) % sliding for layer in range(layers)]
        is_27b = layers == _LAYERS_OF_27B[self.architecture]
        local = {"rope_type": "default", "rope_theta": values.get("rope.freq_base_swa", 10000.0)}
        return {
            "query_pre_attn_scalar": self._hidden_per_head if is_27b else self._head_width,
            "attn_logit_softcapping": None if is_third else values.get("attn_logit_softcapping", 50.0),
            "final_logit_softcapping": values.get("final_logit_softcapping", 0 if is_third else 30.0) or None,
            "layer_types": ["sliding_attention" if window and flag else "full_attention" for flag in sliding],
            "rope_parameters": {"full_attention": rope, "sliding_attention": local} if is_third else rope,
        }

    def _rope(self, divisors: Mapping[str, list[float]]) -> dict[str, Any]:
        rope = {"rope_theta": self.values.get("rope.freq_base", 10000.0)}
        rotated = self.values.get("rope.dimension_count", self._head_width)
        if self.architecture in _PARTIAL_ROPE:
            rope["partial_rotary_factor"] = rotated / self._head_width
        elif rotated != self._head_width:
            raise self._unapplied("rope.dimension_count")
        if any(len(factors) != rotated // 2 for factors in divisors.values()):
            raise refusal(self.file, f"its rotary factors do not fit {rotated} rotated channels")
        return rope | self._scaling(divisors, rotated // 2)

    def _scaling(self, divisors: Mapping[str, list[float]], frequencies: int) -> dict[str, Any]:
        values, kind = self.values, self.values.get("rope.scaling.type", "linear")
        stretch = values.get("rope.scaling.factor", values.get("rope.scale_linear")) or 1.0
        stretch, gain = 1.0 if kind == "none" else stretch, values.get("rope.scaling.attn_factor", 1.0)
        original = {"original_max_position_embeddings": self._original_context}
        if kind == "yarn" and not divisors:
            gain *= 1 + 0.1 * math.log(max(stretch, 1))
            return {"rope_type": "yarn", "factor": stretch, "attention_factor": gain, **original}
        if kind not in ("none", "linear", "longrope"):
            raise self._unapplied("rope.scaling.type")
        if not divisors and gain == 1:
            return {"rope_type": "default"} if stretch == 1 else {"rope_type": "linear", "factor": stretch}
        # longrope is the one kind that takes a divisor for each frequency, so it holds Llama 3's too.
        always, short, long = (divisors.get(name) for name in ROPE_TENSORS)
        factors = {
            name: [stretch * divisor for divisor in always or chosen or [1.0] * frequencies]
            for name, chosen in (("short_factor", short), ("long_factor", long))
        }
        growth = self._context / self._original_context
        return {"rope_type": "longrope", "factor": growth, "attention_factor": gain, **original, **factors}

    @property
    def _hidden_per_head(self) -> int:
        return self.values["embedding_length"] // self.values["attention.head_count"]

    @property
    def _head_width(self) -> int:
        return self.values.get("attention.key_length", self._hidden_per_head)

    @property
    def _context(self) -> int:
        return self.values.get("context_length") or 2048

    @property
    def _original_context(self) -> int:
        return self.values.get("rope.scaling.original_context_length") or self._context

    def _unapplied(self, key: str) -> InputError:
        setting = f"{self.architecture}.{key} = {self.values[key]!r:.60}"
        return refusal(self.file, f"transformers cannot apply its setting {setting}")
