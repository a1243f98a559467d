"""Find why a language model fails, make the smallest change that fixes it, and export the result.

Names load on first use, so that importing rasteer imports no torch.
"""

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rasteer._version import __version__
from rasteer.results.base import Result

if TYPE_CHECKING:
    from rasteer.commands.check import check
    from rasteer.commands.compare import compare
    from rasteer.commands.diagnose import diagnose
    from rasteer.commands.evaluate import evaluate
    from rasteer.commands.explain import explain
    from rasteer.commands.export import export
    from rasteer.commands.generate import generate
    from rasteer.commands.harvest import harvest
    from rasteer.commands.load import load
    from rasteer.commands.preview import preview
    from rasteer.commands.repair import repair
    from rasteer.commands.sweep import sweep
    from rasteer.errors import InputError, RasteerError
    from rasteer.patches.patch import Patch

__all__ = [
    "InputError",
    "Patch",
    "RasteerError",
    "__version__",
    "check",
    "compare",
    "diagnose",
    "evaluate",
    "explain",
    "export",
    "generate",
    "harvest",
    "load",
    "preview",
    "repair",
    "sweep",
]
_HOMES = {
    "InputError": "errors",
    "RasteerError": "errors",
    "Patch": "patches.patch",
}


# Results know nothing of how they are shown, so they are told here, above both layers.
Result.display = staticmethod(partial(import_module, "rasteer.report"))


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'rasteer' has no attribute {name!r}")
    return getattr(import_module(f"rasteer.{_HOMES.get(name, f'commands.{name}')}"), name)


def __dir__() -> list[str]:
    return __all__
