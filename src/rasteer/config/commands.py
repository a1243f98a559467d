"""The options of each command. They are its function's keyword arguments, and its flags."""

from typing import Literal, Self

from pydantic import model_validator

from rasteer.config.base import Names, PathLike, option
from rasteer.config.methods import AdaptOptions, FitOptions, GridOptions
from rasteer.config.shared import (
    BudgetOptions,
    Criteria,
    FolderOptions,
    MatchOptions,
    ModelOptions,
    PatchOptions,
    RankingOptions,
    TaskOptions,
)

_RANK_ROWS = (f"rank{over}{by}" for over in ("", "-neurons", "-both") for by in ("", "-precision", "-recall"))
COMPARE_ROWS = (
    *("base", "fit", "adapt", "lora", "lora-plain", "few-shot", "ia3"),
    *(*_RANK_ROWS, "circuit", "random", "caa", "restricted", "control"),
)

# Pydantic lists the fields of the last base class first.


class RepairConfig(
    ModelOptions,
    Criteria,
    RankingOptions,
    GridOptions,
    AdaptOptions,
    FitOptions,
    TaskOptions,
    MatchOptions,
    BudgetOptions,
    FolderOptions,
):
    method: Literal["auto", "fit", "rank", "adapt"] = option(
        "auto",
        "fit: a gain for each component. rank: the paper's one gain. adapt: a low-rank update. "
        "auto: fit where gains suffice, and else adapt.",
    )

    @model_validator(mode="after")
    def _grid_is_for_rank(self) -> Self:
        if self.method != "rank" and (self.k or self.gain):
            raise ValueError("--k and --gain belong to --method rank. For fit, see --size and --max-gain.")
        return self


class CompareConfig(ModelOptions, GridOptions, TaskOptions, MatchOptions, BudgetOptions, FolderOptions):
    rows: Names | None = option(
        None, "Rows of the table, repeated or with commas; by default all.", "--rows", "--row", metavar="NAME"
    )
    text: PathLike | None = option(
        None, "Report KL on this human text too. It plays no part in any choice.", metavar="FILE"
    )
    steps: int = option(100, "Training steps for the rows lora and ia3.", ge=1)

    @model_validator(mode="after")
    def _rows_are_known(self) -> Self:
        if self.rows == ():
            raise ValueError(f"rows is empty. Choose from {', '.join(COMPARE_ROWS)}.")
        if unknown := set(self.rows or ()) - set(COMPARE_ROWS):
            raise ValueError(f"--rows must be one of {', '.join(COMPARE_ROWS)}, not {min(unknown)!r}.")
        return self


class EvaluateConfig(ModelOptions, TaskOptions, MatchOptions, PatchOptions):
    split: Literal["test", "dev", "train", "all"] = option("test", "The rows to score.")
