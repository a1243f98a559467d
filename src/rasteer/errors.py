"""What the user is told, and the exit status."""

import importlib
import logging
from types import ModuleType

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2

# Notes are logged at INFO and warnings at WARNING; the command prints both on stderr.
log = logging.getLogger("rasteer")


class RasteerError(Exception):
    """A failure that its message explains fully, so the command prints no traceback."""

    exit_status = EXIT_FAILED


class InputError(RasteerError, ValueError):
    """The user can put this right: a bad file, row, model, patch or option."""

    exit_status = EXIT_BAD_INPUT


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or name the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} needs the package {error.name or module}. "
            f'In the rasteer checkout, run: pip install ".[{extra}]"'
        ) from error
