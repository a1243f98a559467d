from types import SimpleNamespace

from rasteer.measure.accuracy import Outcome
from rasteer.methods.candidates import Brief, Candidate, Race

ROWS = [SimpleNamespace(row=SimpleNamespace(group="all")) for _ in range(400)]


class Scripted(Race):
    """A candidate's gains say what its margin is, and how many rows it fails, all after the heats."""

    def score(self, candidate, rows):
        failing = set(map(id, self.rows[200 : 200 + candidate.gains["errors"]]))
        margins = [-1 if id(row) in failing else candidate.gains["margin"] for row in rows]
        return [Outcome(margin > 0, margin > 0, margin, "") for margin in margins]


def entrant(label, kl, errors=0, margin=0.4, **more):
    return Candidate(label, {"errors": errors, "margin": margin}, kl, True, **more)


def winner(*field):
    found = Scripted(Brief(None, None), ROWS).winner(field)
    assert found is None or len(found.outcomes) == len(ROWS)
    return found and found.label


def test_the_cheapest_of_the_equally_accurate_wins():
    assert winner(entrant("dear", 0.004, margin=0.5), entrant("cheap", 0.001, errors=1)) == "cheap"
    assert winner(entrant("dear", 0.004, margin=0.5), entrant("cheap", 0.001, errors=4)) == "dear"


def test_a_lucky_heat_does_not_keep_the_favourite_out_of_the_final():
    lucky, weaker = entrant("lucky", 0.003, 3, margin=0.5), entrant("weaker", 0.001, 4)
    assert winner(lucky, weaker, entrant("fitted", 0.002, favourite=True)) == "fitted"


def test_nothing_over_the_budget_wins():
    assert winner(entrant("over", 0.009), entrant("within", 0.002, errors=30)) == "within"
    assert winner(entrant("over", 0.009)) is None
