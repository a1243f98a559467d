"""Distractors for passing rows: small edits of the answer that the rule rejects.

Without them, a passing row demands the very output that the model gave, and a patch that writes
another valid one seems to break it.
"""

from rasteer.harvesting.cutting import Cut
from rasteer.tasks import Rule


def near_misses(rule: Rule, cut: Cut) -> tuple[str, ...]:
    """The answer with its last visible character dropped, and doubled, wherever the output then fails."""
    text, opening = cut.target.text, cut.case.prompt.opening
    place = len(text[: cut.last].rstrip()) - 1
    # An answer in the middle of an output is a prefix of both valid and invalid ones.
    if place < cut.first or text[cut.last :].strip():
        return ()
    misses = []
    for edit in ("", 2 * text[place]):
        output = text[:place] + edit + text[place + 1 :]
        if not rule.passes(opening, rule.clip(opening, output)):
            misses.append((output + cut.target.end)[cut.first : cut.last + len(edit) - 1])
    return tuple(miss for miss in misses if miss)
