"""Where vLLM would refuse an export, or write other text than rasteer measured."""

from rasteer.exporters.plan import Plan
from rasteer.exporters.source import fetch_file, read_object

_LARGEST_RANK = 512
_WITHOUT_LORA = {"gpt2": "GPT-2", "bloom": "BLOOM", "falcon": "Falcon"}
_INSTEAD = "peft loads it; for vLLM, export with --format checkpoint."


def on_lora(plan: Plan, rank: int) -> tuple[str, ...]:
    if family := _WITHOUT_LORA.get(plan.model_type):
        return (f"vLLM takes no LoRA adapter for a {family} model. {_INSTEAD}",)
    if rank > _LARGEST_RANK:
        return (f"This adapter's rank is {rank}, and vLLM loads at most {_LARGEST_RANK}. {_INSTEAD}",)
    return ()


def on_penalty(plan: Plan) -> tuple[str, ...]:
    file = fetch_file(plan.source, "generation_config.json")
    penalty = read_object(file).get("repetition_penalty") if file else None
    if not isinstance(penalty, int | float) or penalty == 1:
        return ()
    return (
        f"The model's generation_config.json sets a repetition penalty of {penalty}, which vLLM and "
        "transformers apply, and rasteer scores without. Set repetition_penalty to 1 in each request, "
        "or start vLLM with --generation-config vllm.",
    )
