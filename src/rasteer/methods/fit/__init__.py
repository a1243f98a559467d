"""Method `fit`: a gain for each of the components that help most for their KL. See docs/method.md."""

from rasteer.methods.fit.method import Fit

__all__ = ["Fit"]
