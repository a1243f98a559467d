"""What may not count as a repair, whatever a patch does to the rows' scores."""

import random
from types import SimpleNamespace

import pytest
from plain import QUICK, running
from tiny import tiny_model, tiny_tokenizer

import rasteer
from rasteer.config.shared import Criteria
from rasteer.measure.accuracy import Outcome
from rasteer.measure.examples import encode_rows
from rasteer.scoring.exact import Exact
from rasteer.selection.evidence import HeldOut, chance_of_guessing
from rasteer.tasks import Prompt, Row, load_task


def finding(answers, before, after, prompts=None, groups=None, one_answer=False):
    """`before` and `after` hold what the model says on each row."""
    prompts, groups = prompts or [f"p{n}" for n in range(len(answers))], groups or ["all"] * len(answers)
    rows = [
        SimpleNamespace(
            row=Row(Prompt(prompt), answer, group=group), label=answer, scorer=Exact(answer, whole=True)
        )
        for prompt, answer, group in zip(prompts, answers, groups, strict=True)
    ]
    old, new = (
        [Outcome(said == due, said == due, 0.0, said) for said, due in zip(side, answers, strict=True)]
        for side in (before, after)
    )
    return HeldOut(Criteria(), "text", "dev", rows, old, one_answer).test(new, 1)


@pytest.mark.parametrize("minority", [1, 2, 4, 10])
def test_always_giving_the_majority_label_is_no_repair(minority):
    answers = "y" * (40 - minority) + "n" * minority
    assert "guessing" in finding(answers, "n" * 40, "y" * 40).message
    assert finding(answers, "n" * 40, answers).reason is None


def test_by_json_two_spellings_of_a_value_are_one_answer():
    spellings = ['{"ok":true}', '{"ok": true}'] * 18 + ['{"ok": false}'] * 4
    with running() as runner:
        task = load_task([{"prompt": f"p{n}", "answer": text} for n, text in enumerate(spellings)])
        rows = encode_rows(runner.encoder, task.rows, "json")
    before = [Outcome(False, False, 0.0, "x")] * 40
    after = [Outcome(False, False, 0.0, '{ "ok":true}', "true" in text) for text in spellings]
    assert "guessing" in HeldOut(Criteria(), "json", "dev", rows, before, False).test(after, 1).message


def test_a_task_with_one_answer_can_still_be_repaired():
    assert finding("y" * 20, "n" * 20, "y" * 20, one_answer=True).reason is None


def test_a_contradictory_pair_is_never_fixed():
    prompts = [f"p{n // 2}" for n in range(80)]
    found = finding("yn" * 40, "x" * 80, "n" * 80, prompts)
    assert (found.evidence["rows"], found.evidence["fixed"]) == (40, 0)
    assert found.reason


def test_near_copies_count_once():
    prompts = [" " * (n // 4) + ("Word", "word")[n // 4 % 2] + f" {n % 4}" for n in range(40)]
    found = finding("ab" * 20, "x" * 40, "ab" * 20, prompts)
    assert (found.reason, found.evidence["rows"]) == ("chance", 4)


def test_a_sacrificed_group_is_named_but_a_small_loss_is_allowed():
    answers, before = "a" * 30 + "b" * 30 + "c" * 8, "c" * 68
    found = finding(answers, before, answers[:60] + "aaaaaacc", groups=list(answers))
    assert (found.reason, "group c, which falls from 100% to 25%" in found.message) == (
        "sacrifices_group",
        True,
    )
    assert finding(answers, before, answers[:60] + "aacccccc", groups=list(answers)).reason is None


@pytest.mark.parametrize("share", [0.5, 0.9])
def test_a_blind_guesser_passes_the_permutation_test_at_most_as_often_as_alpha(share):
    rng, passed = random.Random(0), 0
    for _ in range(200):
        answers, said = (rng.choices("ab", (share, 1 - share), k=40) for _ in range(2))
        passed += (
            chance_of_guessing(
                answers, [None if a == s else s for a, s in zip(answers, said, strict=True)], 0.05
            )
            <= 0.05
        )
    assert passed <= 12


def test_near_copies_stay_in_one_split():
    rows = [
        {"prompt": " " * n + (word.upper() if n % 2 else word), "answer": "x"}
        for n in range(6)
        for word in "abcdefghijklmnopqrst"
    ]
    splits = {(row.prompt.text.strip().lower(), row.split) for row in load_task(rows).rows}
    assert len(splits) == 20
    assert len({split for _, split in splits}) == 3


def test_copies_that_the_user_put_in_two_splits_are_no_evidence():
    rng = random.Random(0)
    labels = {word: rng.sample([" red", " blue"], 2) for word in "qwertyuiopas"}
    rows = [
        {
            "prompt": " " * n + f"The {word}",
            "answer": right,
            "distractors": [wrong],
            "split": ("train", "dev", "test")[n % 3],
        }
        for word, (right, wrong) in labels.items()
        for n in range(15)
    ]
    result = rasteer.repair(
        (tiny_model("llama"), tiny_tokenizer()), rows, method="fit", cross_validate_below=0, **QUICK
    )
    assert (result.repaired, result.verdict["rows"] <= 12) == (False, True)
