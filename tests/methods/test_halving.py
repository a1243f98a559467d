from types import SimpleNamespace

from rasteer.measure.accuracy import Outcome
from rasteer.methods.context import Candidate, Context
from rasteer.patches.change import Change
from rasteer.selection.halving import SuccessiveHalving

ROWS = [SimpleNamespace(row=SimpleNamespace(group="all")) for _ in range(400)]
HALVING = SuccessiveHalving(Context(None, SimpleNamespace(seed=0), [], [], [], "text", 0.01), ROWS)


def candidate(label, kl, errors=0, margin=0.4, **more):
    """It fails that many rows, all after the rounds."""
    failing = set(map(id, HALVING.rows[200 : 200 + errors]))

    def scorer(rows):
        margins = [-1 if id(row) in failing else margin for row in rows]
        return [Outcome(own > 0, own > 0, own, "") for own in margins]

    return Candidate(label, Change(), kl, True, scorer=scorer, **more)


def best(*field):
    found = HALVING.best(field)
    assert found is None or len(found.outcomes) == len(ROWS)
    return found and found.label


def test_the_cheapest_of_the_equally_accurate_wins():
    assert best(candidate("costly", 0.004, margin=0.5), candidate("cheap", 0.001, errors=1)) == "cheap"
    assert best(candidate("costly", 0.004, margin=0.5), candidate("cheap", 0.001, errors=4)) == "costly"


def test_a_lucky_round_does_not_keep_the_preferred_candidate_out_of_the_final():
    lucky, weaker = candidate("lucky", 0.003, 3, margin=0.5), candidate("weaker", 0.001, 4)
    assert best(lucky, weaker, candidate("fitted", 0.002, preferred=True)) == "fitted"


def test_nothing_over_the_budget_wins():
    assert best(candidate("over", 0.009), candidate("within", 0.002, errors=30)) == "within"
    assert best(candidate("over", 0.009)) is None
