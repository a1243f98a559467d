"""The options of `compare`."""

from typing import Self

from pydantic import model_validator

from rasteer.config.base import Names, PathLike, option
from rasteer.config.baselines import RANK_ROWS, AdapterOptions, PromptingOptions
from rasteer.config.methods import GridOptions
from rasteer.config.shared import FolderOptions, ModelOptions, TrainingOptions

# The default rows of `compare`: for a plain task, beside traffic, and under a rule.
COMPARE_ROWS = (
    *("base", "fit", "adapt", "lora", "lora-plain", "few-shot", "ia3"),
    *(*RANK_ROWS, "circuit", "random", "caa", "restricted", "control"),
)
TRAFFIC_ROWS = ("base", "adapt", "lora-replay", "lora-plain", "few-shot")
RULE_ROWS = ("base", "adapt", "instruction", "prefill")
ALL_ROWS = tuple(dict.fromkeys(COMPARE_ROWS + TRAFFIC_ROWS + RULE_ROWS))


class CompareConfig(
    ModelOptions,
    PromptingOptions,
    AdapterOptions,
    GridOptions,
    TrainingOptions,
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

    @model_validator(mode="after")
    def _rows_are_known(self) -> Self:
        if self.rows == ():
            raise ValueError(f"rows is empty. Choose from {', '.join(ALL_ROWS)}.")
        if unknown := set(self.rows or ()) - set(ALL_ROWS):
            raise ValueError(f"--rows must be one of {', '.join(ALL_ROWS)}, not {min(unknown)!r}.")
        return self
