"""The words follow the worst of the measures, and every warning reaches the top."""

from dataclasses import replace
from pathlib import Path

import pytest
from plain import running, scripted

import rasteer
from rasteer import report
from rasteer.measure.replies import WholeReply, _problem
from rasteer.measure.side_effects import free_generation

STORED = rasteer.load(Path(__file__).parents[1] / "samples/format-1/repair")
CALM = replace(
    STORED,
    kl=0.001,
    over_production=None,
    generation=STORED.generation | {"degraded": False},
    warnings=[],
    broken=0,
    verdict=STORED.verdict | {"rows": 90, "errors": 10, "fixed": 9, "broken": 0},
)
WRONG_FACT = {
    "question": "Capital?",
    "before": "Paris.",
    "after": "Huguenon.",
    "kl": 1.0,
    "problem": 'no longer says "Paris"',
}


@pytest.mark.parametrize(
    ("measures", "harm"),
    [
        ({}, "Negligible"),
        ({"kl": 0.008}, "Slight"),
        ({"kl": 0.07}, "Severe"),
        ({"everyday": [WRONG_FACT]}, "Marked"),
        ({"everyday": [WRONG_FACT] * 2}, "Severe"),
        ({"generation": STORED.generation | {"degraded": True}}, "Severe"),
        (
            {
                "earlier": [
                    {
                        "task": "t",
                        "rows": 50,
                        "before": 1.0,
                        "after": 0.9,
                        "failing": [],
                        "promised": 50,
                        "lost": 5,
                    }
                ]
            },
            "Marked",
        ),
    ],
)
def test_the_words_follow_the_worst_measure(measures, harm):
    result, is_harmless = replace(CALM, **measures).judged(), harm in ("Negligible", "Slight")
    assert result.ship == ("yes" if is_harmless else "review")
    assert f"Side effects  {harm}" in repr(result)
    assert ("Ship: Yes" in repr(result), "To review" in repr(result)) == (is_harmless, not is_harmless)


def test_severe_harm_and_every_warning_are_on_the_first_screen():
    result = replace(CALM, kl=0.07, warnings=["One <b>thing</b>.", "Another."]).judged()
    first_screen = report.page(result).partition("<header>")[2].partition("</header>")[0]
    assert all(
        text in first_screen
        for text in ("review before shipping", "Lower --max-kl", "One &lt;b&gt;thing", "Another.")
    )
    assert repr(result).index("Another.") < repr(result).index("Group")


@pytest.mark.parametrize(
    ("after", "problem"),
    [
        (WholeReply("It is Huguenon.", True, (1, 2, 3)), 'no longer says "Paris"'),
        (WholeReply("Paris, " * 8, False, (1, 2) * 8), "repeats itself"),
        (WholeReply("Paris, yes, Paris, yes.", True, (1, 2) * 3), None),
        (WholeReply("That is paris!", True, (4, 5, 6)), None),
    ],
)
def test_a_spoilt_everyday_reply_is_noticed(after, problem):
    assert _problem("Paris", WholeReply("It is Paris.", True, (1, 2, 3)), after) == problem


def test_stopping_far_more_often_on_ordinary_text_is_harm():
    model, tokenizer = scripted(["a"])
    model.lm_head.weight.data[7, -1] = 1.0

    def ends_at_once():
        return model.lm_head.register_forward_hook(
            lambda _, __, logits: logits.index_fill(-1, logits.new_zeros(1).long(), 99)
        )

    with running(model, tokenizer) as runner:
        found = free_generation(runner, [], ends_at_once)
    assert (found["before"]["stopped"] < 0.5, found["after"]["stopped"], found["degraded"]) == (True, 1, True)
