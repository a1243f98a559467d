"""The settings of the baselines in `compare`."""

from rasteer.config.base import Config, option

# The rows that are method `rank`, each with its components and its metric.
RANK_ROWS = {
    f"rank{over}{by}": (over[1:] or "heads", by[1:] or "f1")
    for over in ("", "-neurons", "-both")
    for by in ("", "-precision", "-recall")
}


class AdapterOptions(Config):
    steps: int = option(100, "Training steps for the rows lora and ia3.", ge=1)


class PromptingOptions(Config):
    instruction: str | None = option(
        None, "What the row instruction adds to each prompt; by default its system prompt.", metavar="TEXT"
    )
    prefill: str | None = option(
        None, "How the row prefill begins each reply; by default as passing replies begin.", metavar="TEXT"
    )


class BaselineConfig(Config):
    # peft's default, with the usual alpha of twice the rank.
    lora_rank: int = 8

    # `lora-plain`, as the tutorials train it.
    plain_epochs: int = 3
    plain_rows: int = 8
    # The search starts in the middle, and goes on while the best rate has a neighbour that is untried.
    plain_learning_rates: tuple[float, ...] = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)

    # `lora-replay`. Each search starts in the middle. A ratio is replayed replies for each row of the task.
    replay_rows: int = 16
    replay_steps: int = 40
    replay_learning_rates: tuple[float, ...] = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3)
    replay_ratios: tuple[int, ...] = (1, 3, 7)
    # This share of the guard traffic is not trained on, and chooses the setting.
    replay_choosing_share: float = 0.2

    # `prefill` tries the longest start that each of these shares of the passing replies has.
    prefill_shares: tuple[float, ...] = (0.8, 0.4, 0.1)
    prefill_tokens: int = 8

    # `few-shot`: the numbers of worked examples to try.
    shots: tuple[int, ...] = (4, 10, 20)

    # `lora` and `ia3`, which are guarded. As with `fit`, one learning rate serves all short answers.
    lora_learning_rate: float = 5e-4
    ia3_learning_rate: float = 6e-3
    # Whole replies ask for a larger change, so each of these multiples is tried.
    chat_rate_factors: tuple[float, ...] = (1, 3, 9)
    guarded_rows: int = 16
    guard_passages: int = 2
    least_margin: float = 1.0
    # A token of a whole reply is left alone once it leads by this many logits.
    margin_cut_off: float = 4.0
    # The weight of the KL penalty: its start, its bounds, and its factor in each step.
    first_penalty: float = 20.0
    penalty_range: tuple[float, float] = (0.5, 300.0)
    penalty_step: float = 1.1
    # The shares of the run at which a checkpoint is offered, and the strengths of the last one.
    checkpoints: tuple[float, ...] = (0.25, 0.5, 1.0)
    strengths: tuple[float, ...] = (0.8, 0.9, 1.15)

    # `caa`: the rows to contrast, and the grid of depths and strengths. KL is measured at one strength.
    caa_rows: int = 64
    caa_depths: tuple[float, ...] = (0.25, 0.5, 0.75, 1.0)
    caa_strengths: tuple[float, ...] = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1.0, 2.0)
    caa_measured_at: float = 1 / 8

    # `circuit`: the pairs of rows to patch between.
    circuit_pairs: int = 24

    # `restricted` applies if train rows hold this share of dev's answers, and compares at most so many whole.
    least_covered: float = 0.8
    most_compared: int = 20


BASELINES = BaselineConfig()
