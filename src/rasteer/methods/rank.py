"""Method `rank`, from Rai et al. (2025): multiply the k most reliable components by one gain."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rasteer.diagnosis.scan import diagnose_components
from rasteer.diagnosis.scores import Ranking, Scores
from rasteer.measure.examples import Example
from rasteer.methods.candidates import Brief, Candidate

SIZES = (5, 10, 20, 30, 40, 50, 60)
GAINS = (1.1, 1.2, 1.3, 1.4, 1.5, 1.6, 1.7, 1.8, 1.9, 2.0)


@dataclass(frozen=True)
class Rank:
    brief: Brief
    components: str = "heads"
    ranking: Ranking = field(default_factory=Ranking)
    promotion: float = 0.5
    sizes: Sequence[int] = SIZES
    gains: Sequence[float] = GAINS
    # The components to diagnose. A repair's report covers all, and the ranking then shares that pass.
    diagnosed: str = "both"

    def propose(self, train: Sequence[Example], varied: bool) -> list[Candidate]:
        scores = diagnose_components(self.brief.runner, train, self.diagnosed, self.promotion)
        names = ranked_names(scores, self.components, self.ranking, max(self.sizes))
        return grid(self.brief, names, self.sizes, self.gains)


def ranked_names(scores: Scores, components: str, ranking: Ranking, count: int) -> list[str]:
    return [scores.name(index) for index in scores.ranked(components, ranking)[:count].tolist()]


def grid(brief: Brief, names: Sequence[str], sizes: Sequence[int], gains: Sequence[float]) -> list[Candidate]:
    """The first k of `names` at each gain. KL is measured once for each k, and scaled by (gain - 1)²."""
    gains = sorted(set(gains) - {1.0})
    middle = len(gains) // 2
    rows = [
        [Candidate(f"top {size} × {gain:g}", dict.fromkeys(names[:size], gain)) for gain in gains]
        for size in sorted({min(size, len(names)) for size in sizes})
    ]
    brief.measure([row[middle] for row in rows])
    for row in rows:
        unit = row[middle].kl / (gains[middle] - 1) ** 2
        for candidate, gain in zip(row, gains, strict=True):
            candidate.kl = unit * (gain - 1) ** 2
    return [candidate for row in rows for candidate in row]
