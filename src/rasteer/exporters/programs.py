"""Running another program quietly, and saying why it failed. No torch."""

import subprocess
from collections.abc import Sequence

from rasteer.errors import RasteerError, log

_LINES_SHOWN = 6


def run(command: Sequence[object], purpose: str, stdin: str = "") -> None:
    """If it fails, the error's message ends with its last words."""
    words = [str(word) for word in command]
    log.debug("Running %s", words)
    done = subprocess.run(
        words, input=stdin, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if done.returncode:
        last_words = "\n".join(f"    {line}" for line in done.stdout.strip().splitlines()[-_LINES_SHOWN:])
        raise RasteerError(f"{purpose} failed with status {done.returncode}:\n{last_words}")
