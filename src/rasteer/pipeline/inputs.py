"""From a task to what the methods are given."""

from collections.abc import Sequence
from dataclasses import dataclass

from rasteer.config.commands import CompareConfig, RepairConfig
from rasteer.config.shared import RankingOptions
from rasteer.errors import InputError, log
from rasteer.measure.examples import Example, encode_rows
from rasteer.measure.guard import Guard, Passage, keep_passages
from rasteer.measure.guard_prompts import PARTS
from rasteer.measure.preview import chat_note
from rasteer.methods.context import Context
from rasteer.model.runner import Runner
from rasteer.tasks import SPLITS, Row, Task


@dataclass(frozen=True)
class Inputs:
    """A task's rows by split, and the rows and passages given with `--keep`, as tokens."""

    runner: Runner
    config: RepairConfig | CompareConfig
    splits: dict[str, list[Example]]
    kept_rows: list[Example]
    kept_passages: list[Passage]

    def context(self, parts: tuple[str, ...] = PARTS) -> Context:
        """`parts` are those of the guard text that will be needed."""
        config, train, dev = self.config, self.splits["train"], self.splits["dev"]
        guard = Guard(self.runner, config.seed, self.kept_passages, config.guard_tokens, parts)
        promotion = RankingOptions.of(config).promotion_threshold
        return Context(self.runner, guard, train, dev, self.kept_rows, config.match, config.max_kl, promotion)


def encode_inputs(
    runner: Runner, task: Task, keep: Sequence[str | Row], config: RepairConfig | CompareConfig
) -> Inputs:
    splits = encode_splits(runner, task, config.match)
    held_out = {row.prompt.loose_key for row in task.rows if row.split != "train"}
    rows = [row for row in keep if isinstance(row, Row)]
    outside = [row for row in rows if row.prompt.loose_key not in held_out]
    if left_out := len(rows) - len(outside):
        log.warning("%d kept rows are dev or test rows of the task, so they are left out.", left_out)
    kept = encode_rows(runner.encoder, outside, "prefix" if config.match == "prefix" else "text")
    texts = [text for text in keep if isinstance(text, str)]
    return Inputs(
        runner, config, splits, kept, keep_passages(runner.encoder, texts, kept, config.guard_tokens)
    )


def encode_splits(runner: Runner, task: Task, match: str = "text") -> dict[str, list[Example]]:
    """Every row is encoded before any work, so that one past the context is refused at once."""
    examples = encode_rows(runner.encoder, task.rows, match)
    if note := chat_note(runner.encoder, task.rows):
        log.info("%s", note)
    return {split: [example for example in examples if example.row.split == split] for split in SPLITS}


def check_components(runner: Runner, components: str) -> None:
    span = runner.shape.span(components)
    if span.start == span.stop:
        other = "heads" if components == "neurons" else "neurons"
        raise InputError(f"This model has no {components} that can be scaled. Use --components {other}.")
