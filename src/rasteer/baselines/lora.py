"""LoRA of rank 8, on every attention projection and on each MLP's down projection."""

from rasteer.baselines.adapter import Adapter, attention_inputs, holder_name, import_peft, output_projections
from rasteer.baselines.trained import Trained

_RANK = 8


class Lora(Trained):
    learning_rate = 5e-4
    linear_in = "lora_B"

    def new_adapter(self) -> Adapter:
        runner = self.bench.runner
        outputs = output_projections(runner, "heads") + output_projections(runner, "neurons")
        paths = attention_inputs(runner) + outputs
        config = import_peft().LoraConfig(
            r=_RANK, lora_alpha=2 * _RANK, target_modules=list(map(holder_name, paths))
        )
        return Adapter(runner, paths, config, self.bench.seed)
