"""Method `fit` as a row, with the defaults of `repair`."""

from dataclasses import asdict

from rasteer.baselines.rival import Rival
from rasteer.methods.candidates import Brief, Candidate
from rasteer.methods.fit import Fit, Recipe


class Fitted(Rival):
    @property
    def options(self) -> object:
        return asdict(Recipe())

    def propose(self, brief: Brief) -> list[Candidate]:
        bench = self.bench
        return Fit(brief, "both", bench.recipe(), bench.failing(), bench.held()).propose(bench.train, True)
