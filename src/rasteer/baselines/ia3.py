"""IA3: a trained factor for every query, key and value, and for every MLP neuron."""

from rasteer.baselines.adapter import Adapter, attention_inputs, holder_name, import_peft, output_projections
from rasteer.baselines.trained import Trained


class Ia3(Trained):
    learning_rate = 6e-3
    linear_in = "ia3_l"

    def new_adapter(self) -> Adapter:
        runner = self.bench.runner
        neurons = output_projections(runner, "neurons")
        paths = attention_inputs(runner) + neurons
        config = import_peft().IA3Config(
            target_modules=list(map(holder_name, paths)), feedforward_modules=list(map(holder_name, neurons))
        )
        return Adapter(runner, paths, config, self.bench.seed)
