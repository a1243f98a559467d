"""Method `adapt`: a low-rank update, trained on whole answers under a KL penalty. See docs/method.md."""

from rasteer.methods.adapt.method import Adapt

__all__ = ["Adapt"]
