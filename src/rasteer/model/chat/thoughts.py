"""The markers that reasoning models put around a thought, such as <think> and </think>."""

import re

from rasteer.errors import InputError

# The keys under which a turn holds its thought apart from its content.
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")

_MARKER = re.compile(
    r"[<\[◁]\|?/?(?:\w+:|(?:start|begin|end)_(?:of_)?)?(?:think|thinking|thought|reasoning)(?::\w+)?\|?[>\]▷]",
    re.IGNORECASE,
)
_BRACKET = re.compile(r"^.\|?")


def _closes(marker: str) -> bool:
    return "/" in marker or "end_" in marker.lower()


def _closer(opener: str) -> str:
    closer, count = re.subn("start|begin", "END" if opener.isupper() else "end", opener, flags=re.IGNORECASE)
    return closer if count else _BRACKET.sub(r"\g<0>/", opener)


def has_thought(markup: str) -> bool:
    return bool(_MARKER.search(markup))


def closing(header: str, reply: str) -> str:
    """What must come before `reply` to close a thought that the turn's `header` leaves open."""
    markers = list(_MARKER.finditer(header))
    if not markers or _closes(opener := markers[-1].group()) or header[markers[-1].end() :].strip():
        return ""
    first = _MARKER.search(reply)
    if first and first.group() == _closer(opener):
        return ""
    return f"\n{_closer(opener)}\n\n" if header.endswith("\n") else _closer(opener)


def without_empty_thought(reply: str) -> str:
    """`reply` from where its leading markers end, if it has any. A real thought keeps its markers."""
    bare = reply
    while marker := _MARKER.match(bare.lstrip()):
        bare = bare.lstrip()[marker.end() :].lstrip("\n")
    return reply if has_thought(bare) else bare


def without_thought(content: str, closers: set[str], where: str) -> str:
    """What follows the thought that `content` starts with. Its opening marker may have been in the prompt."""
    opener = _MARKER.match(content.lstrip())
    if opener and not _closes(opener.group()):
        closers = {_closer(opener.group())}
        if _closer(opener.group()) not in content:
            raise InputError(
                f"{where}: the reply opens a thought with {opener.group()}, and never closes it."
            )
    for closer in sorted(closers):
        if closer in content:
            return content.partition(closer)[2].lstrip()
    return content


def closers_in(markup: str) -> set[str]:
    return {marker if _closes(marker) else _closer(marker) for marker in _MARKER.findall(markup)}
