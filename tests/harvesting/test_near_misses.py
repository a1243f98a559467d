from types import SimpleNamespace

import pytest

from rasteer.commands.harvest.cutting import Cut, near_misses
from rasteer.commands.harvest.writing import Output
from rasteer.scoring.by_rule import by_rule
from rasteer.tasks import Prompt, Row, load_rule


@pytest.mark.parametrize(
    ("prompt", "text", "end", "span", "expected"),
    [
        ("f(g(x", "))\n", "", (0, 3), (")\n", ")))\n")),
        ("f(g(x", " + 1))", "<end>", (4, 11), (")<end>", ")))<end>")),
        ("x = 1", "23\n", "", (0, 3), ()),  # Both edits are valid too.
        ("f(g(x", ") + 1)\n", "", (0, 1), ()),  # The answer is not the end of the output.
    ],
)
def test_only_edits_that_the_rule_rejects_become_distractors(prompt, text, end, span, expected):
    scorer = by_rule(Row(Prompt(prompt), ""), load_rule("python"), None)
    cut = Cut(SimpleNamespace(scorer=scorer), Output(text, end, True), *span)
    assert near_misses(cut) == expected
