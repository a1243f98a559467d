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
from rasteer.measure.traffic.sampling import TrafficSample
from rasteer.methods.context import Context
from rasteer.model.execution.runner import Runner
from rasteer.patches.change import Change
from rasteer.pipeline.traffic import read_traffic
from rasteer.tasks import SPLITS, Row, Rule, Task
from rasteer.tasks.rules.custom import Mender


@dataclass(frozen=True)
class Sources:
    """All that was read before the model opened. `keep` is from `--keep`, and `sample` from `--traffic`."""

    task: Task
    keep: Sequence[str | Row] = ()
    sample: TrafficSample | None = None
    rule: Rule | None = None
    mend: Mender | None = None


@dataclass(frozen=True)
class Inputs:
    """A task's rows by split, and the rows and passages given with `--keep`, as tokens."""

    runner: Runner
    config: RepairConfig | CompareConfig
    sources: Sources
    splits: dict[str, list[Example]]
    kept_rows: list[Example]
    kept_passages: list[Passage]

    def context(self, parts: tuple[str, ...] = PARTS, earlier: Change | None = None) -> Context:
        """`parts` are those of the guard text that will be needed. The model answers any traffic here."""
        config, runner, earlier, sample = self.config, self.runner, earlier or Change(), self.sources.sample
        rows = [example for split in self.splits.values() for example in split]
        traffic = read_traffic(runner, sample, rows, earlier) if sample else None
        logged = [row.passage for row in traffic.guard] if traffic else []
        return Context(
            runner,
            Guard(runner, config.seed, self.kept_passages, config.guard_tokens, parts, logged),
            self.splits["train"],
            self.splits["dev"],
            self.kept_rows,
            config.match,
            config.max_kl,
            RankingOptions.of(config).promotion_threshold,
            earlier,
            traffic=traffic,
            mend=self.sources.mend,
        )


def encode_inputs(runner: Runner, sources: Sources, config: RepairConfig | CompareConfig) -> Inputs:
    task, keep = sources.task, sources.keep
    splits = encode_splits(runner, task, config.match, sources.rule, config.max_new_tokens)
    held_out = {row.prompt.loose_key for row in task.rows if row.split != "train"}
    rows = [row for row in keep if isinstance(row, Row) and row.answer]
    outside = [row for row in rows if row.prompt.loose_key not in held_out]
    if left_out := len(rows) - len(outside):
        log.warning("%d kept rows are dev or test rows of the task, so they are left out.", left_out)
    kept = encode_rows(runner.encoder, outside, "prefix" if config.match == "prefix" else "text")
    texts = [text for text in keep if isinstance(text, str)]
    passages = keep_passages(runner.encoder, texts, kept, config.guard_tokens)
    return Inputs(runner, config, sources, splits, kept, passages)


def encode_splits(
    runner: Runner,
    task: Task,
    match: str = "text",
    rule: Rule | None = None,
    max_new_tokens: int | None = None,
) -> dict[str, list[Example]]:
    """Every row is encoded before any work, so that one past the context is refused at once."""
    examples = encode_rows(runner.encoder, task.rows, match, True, rule, max_new_tokens)
    if note := chat_note(runner.encoder, task.rows):
        log.info("%s", note)
    return {split: [example for example in examples if example.row.split == split] for split in SPLITS}


def check_components(runner: Runner, components: str) -> None:
    span = runner.shape.span(components)
    if span.start == span.stop:
        other = "heads" if components == "neurons" else "neurons"
        raise InputError(f"This model has no {components} that can be scaled. Use --components {other}.")
