"""Running another program quietly, and saying why it failed. No torch."""

import subprocess
from collections.abc import Sequence

from rasteer.errors import RasteerError, log

_LINES_SHOWN = 6


class ProgramError(RasteerError):
    """Another program failed; the message ends with its last words."""


def run(command: Sequence[object], purpose: str, stdin: str = "") -> None:
    words = [str(word) for word in command]
    log.debug("Running %s", words)
    done = subprocess.run(
        words, input=stdin, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if done.returncode:
        last_words = "\n".join(f"    {line}" for line in done.stdout.strip().splitlines()[-_LINES_SHOWN:])
        raise ProgramError(f"{purpose} failed with status {done.returncode}:\n{last_words}")
