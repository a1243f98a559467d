"""Method `rank` as a row."""

from dataclasses import dataclass

from rasteer.baselines.rival import NotApplicable
from rasteer.baselines.scaling import Scaling
from rasteer.diagnosis.scores import Ranking
from rasteer.methods.rank import ranked_names


@dataclass
class Ranked(Scaling):
    metric: str = "f1"

    def ordered(self, count: int) -> list[str]:
        if self.metric == "precision" and len({row.answer.tokens for row in self.bench.train}) == 1:
            raise NotApplicable("Precision is undefined, since every train row has the same answer.")
        return ranked_names(self.bench.diagnosis(), self.components, Ranking(self.metric), count)
