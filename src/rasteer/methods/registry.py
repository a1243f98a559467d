"""The methods of `repair`, by name."""

from rasteer.methods.adapt import Adapt
from rasteer.methods.base import Method
from rasteer.methods.fit import Fit
from rasteer.methods.rank import Rank

METHODS: dict[str, type[Method]] = {"fit": Fit, "adapt": Adapt, "rank": Rank}
