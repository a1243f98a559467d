"""What llama.cpp calls a model's architecture and projections."""

from types import ModuleType

import torch
from torch import Tensor

from rasteer.errors import InputError
from rasteer.exporters.plan import Plan

# By transformers' model_type. These are the families whose output projections llama.cpp's converter
# stores as they are. It rescales those of some others, where an adapter would load and be wrong.
_SAME_NAME = (
    *("apertus", "arcee", "bloom", "cohere2", "ernie4_5", "exaone4", "falcon", "gemma", "gemma2", "gemma3"),
    *("gemma3n", "glm4", "gpt2", "granite", "granitemoe", "lfm2", "llama", "nemotron", "olmo", "olmo2"),
    *("olmoe", "phi3", "qwen2", "qwen3", "seed_oss", "smollm3", "stablelm", "starcoder2"),
)
ARCHITECTURES = {name: name for name in _SAME_NAME} | {
    "cohere": "command-r",
    "gemma3_text": "gemma3",
    "gemma3n_text": "gemma3n",
    "glm": "chatglm",
    "gpt_bigcode": "starcoder",
    "gpt_neox": "gptneox",
    "hunyuan_v1_dense": "hunyuan-dense",
    "lfm2_moe": "lfm2moe",
    "ministral3": "mistral3",
    "mistral": "llama",
    "mixtral": "llama",
    "olmo3": "olmo2",
    "phi": "phi2",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
}
# A user's own LoRA may sit on any projection. These families' others are stored as they are too, but
# that the first three have the rows of each query and key head interleaved.
_INTERLEAVED = ("llama", "mistral", "mixtral")
_ANY_PROJECTION = (*_INTERLEAVED, "gemma", "gemma2", "gemma3_text", "gpt2", "phi3", "qwen2", "qwen3")
_OUTPUTS = ("attn_output", "ffn_down", "ffn_down_shexp")
_INSTEAD = "Export with --format gguf, or with --format lora and then llama.cpp's convert_lora_to_gguf.py."


def gguf_names(gguf: ModuleType, plan: Plan) -> tuple[str, dict[str, str]]:
    """The architecture, and the name of the base file's tensor for each edited module path."""
    architecture = ARCHITECTURES.get(plan.model_type)
    known = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    if architecture is None or architecture not in known:
        raise InputError(
            f"gguf-lora does not know llama.cpp's names for {plan.model_type} models. {_INSTEAD}"
        )
    table = gguf.get_tensor_name_map(known[architecture], plan.layers)
    names = {}
    for edit in plan.edits:
        # The table knows the decoder outside any multimodal wrapper, and some families without a prefix.
        path = edit.path.replace("language_model.", "")
        name = table.get_name(path) or table.get_name(path.partition(".")[2])
        if name is None:
            raise InputError(f"gguf-lora does not know llama.cpp's name for {edit.path}. {_INSTEAD}")
        if plan.source.adapter and plan.model_type not in _ANY_PROJECTION and not name.endswith(_OUTPUTS):
            raise InputError(f"gguf-lora does not know how llama.cpp stores {edit.path}. {_INSTEAD}")
        names[edit.path] = f"{name}.weight"
    return architecture, names


def row_order(plan: Plan, name: str, outputs: int) -> Tensor:
    """[outputs]: which of the model's rows each row of the GGUF tensor `name` is."""
    rows = torch.arange(outputs)
    if plan.model_type not in _INTERLEAVED or not name.endswith(("attn_q.weight", "attn_k.weight")):
        return rows
    # llama.cpp rotates neighbouring channels together, where transformers pairs the halves of a head.
    heads = plan.config.num_attention_heads if "attn_q" in name else plan.config.num_key_value_heads
    return rows.view(heads, 2, -1).transpose(1, 2).flatten()
