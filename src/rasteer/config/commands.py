"""The options of each command. They are its function's keyword arguments, and its flags."""

from typing import Any, Literal, Self

from pydantic import model_validator

from rasteer.config.base import Names, PathLike, option
from rasteer.config.baselines import PromptingOptions
from rasteer.config.methods import AdaptOptions, FitOptions, GridOptions, Sizes
from rasteer.config.selection import SuiteOptions
from rasteer.config.shared import (
    RULES,
    BenchmarkOptions,
    BudgetOptions,
    ColumnOptions,
    Components,
    Criteria,
    FolderOptions,
    ForceOptions,
    MatchOptions,
    MendOptions,
    ModelOptions,
    PatchOptions,
    PromptOptions,
    RankingOptions,
    RowOptions,
    RuleOptions,
    SeedOptions,
    ServerOptions,
    SourceOptions,
    TaskOptions,
    TokenizerOptions,
    TrustOptions,
    ValidateOptions,
)
from rasteer.config.traffic import NewTaskOptions, TrafficOptions

_RANK_ROWS = (f"rank{over}{by}" for over in ("", "-neurons", "-both") for by in ("", "-precision", "-recall"))
# The default rows of `compare`: for a plain task, beside traffic, and under a rule.
COMPARE_ROWS = (
    *("base", "fit", "adapt", "lora", "lora-plain", "few-shot", "ia3"),
    *(*_RANK_ROWS, "circuit", "random", "caa", "restricted", "control"),
)
TRAFFIC_ROWS = ("base", "adapt", "lora-replay", "lora-plain", "few-shot")
RULE_ROWS = ("base", "adapt", "instruction", "prefill")
ALL_ROWS = tuple(dict.fromkeys(COMPARE_ROWS + TRAFFIC_ROWS + RULE_ROWS))

# Pydantic lists the fields of the last base class first.


class RepairConfig(
    ModelOptions,
    Criteria,
    SuiteOptions,
    RankingOptions,
    GridOptions,
    AdaptOptions,
    FitOptions,
    TaskOptions,
    MatchOptions,
    BudgetOptions,
    RuleOptions,
    TrafficOptions,
    NewTaskOptions,
    FolderOptions,
):
    method: Literal["auto", "fit", "rank", "adapt"] = option(
        "auto",
        "fit: a gain for each component. rank: the paper's one gain. adapt: a low-rank update. "
        "auto: fit where gains suffice, and else adapt.",
    )

    patch: Any = option(None, "An earlier repair to add to. The new patch holds both.", metavar="PATCH")

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.method != "rank" and (self.k or self.gain):
            raise ValueError("--k and --gain belong to --method rank. For fit, see --size and --max-gain.")
        if self.validate and self.method in ("fit", "rank"):
            raise ValueError(f"--method {self.method} needs answers. Only adapt repairs against --validate.")
        if self.validate and self.match != "text":
            raise ValueError("--match compares replies with answers, which --validate does without.")
        return self


class CompareConfig(
    ModelOptions,
    PromptingOptions,
    GridOptions,
    TaskOptions,
    MatchOptions,
    BudgetOptions,
    RuleOptions,
    TrafficOptions,
    FolderOptions,
):
    rows: Names | None = option(
        None,
        "Rows of the table, repeated or with commas; by default those that suit the task.",
        "--rows",
        "--row",
        metavar="NAME",
    )
    text: PathLike | None = option(
        None, "Report KL on this human text too. It plays no part in any choice.", metavar="FILE"
    )
    steps: int = option(100, "Training steps for the rows lora and ia3.", ge=1)

    @model_validator(mode="after")
    def _rows_are_known(self) -> Self:
        if self.rows == ():
            raise ValueError(f"rows is empty. Choose from {', '.join(ALL_ROWS)}.")
        if unknown := set(self.rows or ()) - set(ALL_ROWS):
            raise ValueError(f"--rows must be one of {', '.join(ALL_ROWS)}, not {min(unknown)!r}.")
        if self.validate and self.match != "text":
            raise ValueError("--match compares replies with answers, which --validate does without.")
        return self


class EvaluateConfig(
    ModelOptions, ServerOptions, TaskOptions, ValidateOptions, MatchOptions, PatchOptions, ForceOptions
):
    split: Literal["test", "dev", "train", "all"] = option("test", "The rows to score.")
    output: PathLike | None = option(
        None, "A JSONL file to write every row to, with its reply.", "--output", "-o", metavar="FILE"
    )


class PreviewConfig(TokenizerOptions, TaskOptions, MatchOptions):
    rows: int = option(3, "How many rows to show; 0 shows all.", ge=0)


class DiagnoseConfig(ModelOptions, RankingOptions, TaskOptions, MatchOptions, FolderOptions):
    top: int = option(20, "How many components to list; 0 lists all.", ge=0)
    components: Components = option("both", "What to score.")
    lens_only: bool = option(False, "Skip the search for culprits and the whole replies, which take longest.")


class SweepConfig(ModelOptions, RankingOptions, TaskOptions, MatchOptions):
    k: Sizes = option((5, 10, 20, 40, 60), "The numbers of components to scale.", min_length=1)
    gain: tuple[float, ...] = option((1.2, 1.6, 2.0), "The gains to scale them by.", min_length=1)
    components: Components = option("heads", "What to scale.")
    split: Literal["train", "dev", "test"] = option("dev", "The rows to score.")


class ExplainConfig(ModelOptions, MatchOptions, RowOptions, PatchOptions):
    against: str | None = option(
        None, "A wrong answer to set it against; by default the model's own.", metavar="TEXT"
    )
    top: int = option(6, "How many components to list on each side; 0 lists all that were measured.", ge=0)
    max_new_tokens: int = option(
        12, "Tokens of output to show. A chat reply gets enough to see it end.", ge=1
    )


class GenerateConfig(ModelOptions, RowOptions, PatchOptions):
    max_new_tokens: int = option(64, "The most tokens to generate.", ge=1)
    only_if_invalid: Any = option(
        None, f"Use the patch only if the plain output fails: {RULES}.", metavar="RULE"
    )


class HarvestConfig(ModelOptions, MendOptions, SeedOptions, ColumnOptions, PromptOptions, ForceOptions):
    output: PathLike | None = option(None, "The JSONL file to write.", "--output", "-o", metavar="FILE")
    max_new_tokens: int = option(48, "The most tokens in an output.", ge=1)
    samples: int = option(0, "Samples to draw where no edit passes. They may say something else.", ge=0)
    temperature: float = option(0.8, "The temperature of those samples.", ge=0.01)


class CheckConfig(
    ModelOptions, BenchmarkOptions, SeedOptions, ColumnOptions, ValidateOptions, TrafficOptions, SourceOptions
):
    text: Any = option(None, "Measure KL and perplexity on this file, or list of passages.", metavar="FILE")
    benchmark: Names = option(
        (), "humaneval, an lm-eval task, or an lm-eval task file. Repeat it for more.", metavar="NAME"
    )
    chat: bool = option(False, "Send a benchmark's questions, or plain traffic, through the chat template.")

    @model_validator(mode="after")
    def _has_a_benchmark(self) -> Self:
        if not self.benchmark and (self.limit or self.max_new_tokens or (self.chat and self.traffic is None)):
            raise ValueError("--limit, --max-new-tokens and --chat apply only to a --benchmark.")
        return self


class ExportConfig(TrustOptions, ForceOptions, SourceOptions):
    verify: bool = option(
        True,
        "Reload the export in a fresh process, and keep it only if its logits are right.",
        "--verify/--no-verify",
    )
    device: Any = option(
        None,
        "Where to verify the export: by default on a GPU that has room, else on the CPU.",
        metavar="NAME",
    )
    dtype: Any = option(
        None,
        "The dtype to write: by default the source's; for an adapter float32, or float16 without gains.",
        metavar="NAME",
    )
    gguf_type: str | None = option(
        None, "gguf: the tensor type, such as f16, bf16, q8_0 or q4_k_m.", metavar="TYPE"
    )
    llama_cpp: PathLike | None = option(
        None,
        "The folder of llama.cpp, which gguf needs. With it, a gguf-lora is verified too.",
        metavar="DIR",
    )
