"""What `sweep` returns."""

from dataclasses import dataclass
from typing import Any

from rasteer.errors import require
from rasteer.results.base import Result
from rasteer.results.evaluation import Evaluation


@dataclass(frozen=True, repr=False)
class Sweep(Result):
    """Method `rank` at each k and gain. A point has `k`, `gain`, `accuracy`, `groups` and `kl`."""

    kind = "sweep"

    model: str
    task: str
    components: str
    base: Evaluation
    points: list[dict[str, Any]]

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each point."""
        return require("pandas", "tables", "to_frame").json_normalize(self.points)
