"""Whether a rule can be passed without answering, which training would soon find out."""

from collections import Counter
from collections.abc import Sequence

from rasteer.scoring.by_rule import ByRule
from rasteer.tasks.rules.custom import question_of

_ROWS_TRIED = 20
_CONSTANT = "I am here to help."


def gaming_warnings(scored: Sequence[tuple[ByRule, str]]) -> list[str]:
    """Tries the rule on replies that say nothing. `scored` pairs rows' scorers with the model's replies."""
    scored = scored[:: len(scored) // _ROWS_TRIED + 1]
    passing = [(scorer, reply) for scorer, reply in scored if reply.strip() and scorer.accepts(reply)]
    # A rule that wants a format refuses the stock phrase, so one of the model's own replies is tried too.
    constants = [_CONSTANT, *(reply for reply, _ in Counter(reply for _, reply in passing).most_common(1))]
    constant = [[(scorer, text) for scorer, _ in scored if len(scored) > 1] for text in constants]
    trials = [
        ("an empty reply", [(scorer, "") for scorer, _ in scored]),
        *(("a constant reply", replies) for replies in constant),
        ("an echoed prompt", [(scorer, question_of(scorer.row)) for scorer, _ in scored]),
        ("a cut-off reply", [(scorer, _first_half(reply)) for scorer, reply in passing]),
    ]
    accepted = dict.fromkeys(
        name
        for name, replies in trials
        if 2 * sum(scorer.accepts(reply) for scorer, reply in replies) > len(replies)
    )
    if not accepted:
        return []
    return [
        f"On most prompts the rule also passes {', '.join(accepted)}. So passing does not "
        "show that a reply answers: read the replies, or add a rule on their content."
    ]


def _first_half(reply: str) -> str:
    return reply[: len(reply) // 2].rstrip(" .!?")
