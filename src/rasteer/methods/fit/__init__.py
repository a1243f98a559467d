"""Method `fit`: choose components by benefit for harm, and fit a gain for each. See docs/method.md."""

from rasteer.methods.fit.descent import Recipe
from rasteer.methods.fit.method import Fit

__all__ = ["Fit", "Recipe"]
