"""Repairing a deployed model from a few failures, beside its traffic."""

import json
import random
from dataclasses import replace

import pytest
from deployed import OTHER_SYSTEM, chat, deployed_model, failures, messages, traffic
from plain import greedy, merged, write_rows

import rasteer
from rasteer.measure.traffic.prompts import request
from rasteer.measure.traffic.sampling import sample_traffic
from rasteer.methods.adapt import Adapt
from rasteer.report.sections.replies import of_triggers
from rasteer.tasks import Prompt

QUICK = {"max_kl": 1.0, "guard_tokens": 256}


@pytest.fixture(scope="module")
def model():
    return deployed_model()


@pytest.fixture(scope="module")
def result(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployed")
    log = write_rows(folder / "log.jsonl", traffic())
    return rasteer.repair(model, failures(6), traffic=log, output=folder / "fix", **QUICK)


def reply(model, tokenizer, row):
    """By plain decoding, which shares no code with rasteer's."""
    asked = [turn for turn in row["messages"] if turn["role"] != "assistant"]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True).input_ids
    return tokenizer.decode(greedy(model, prompt, 6)).partition("<|end|>")[0]


def kinds(result):
    return [reason["kind"] for reason in result.reasons]


def test_the_bug_s_kind_is_fixed_and_the_job_is_kept(model, result):
    edited, tokenizer = merged(model[0], result.patch), model[1]
    unseen = failures(20, seed=9)
    assert {reply(*model, row) for row in unseen} == {"red"}
    assert sum(reply(edited, tokenizer, row) == "blue" for row in unseen) >= 18
    usual = [chat(text) for text in messages(40, 10, "yes", "no")]
    usual += [chat(text, system=OTHER_SYSTEM) for text in messages(10, 11, "yes", "no")]
    assert [reply(edited, tokenizer, row) for row in usual] == [reply(*model, row) for row in usual]


def test_a_handful_of_failures_leaves_new_rows_unproved_and_test_rows_prove_them(model, result):
    assert (result.ship, result.verdict["basis"]) == ("review", "train")
    assert "unproved" in kinds(result)
    assert "own_job" not in kinds(result)
    tested = failures(6) + [row | {"split": "test"} for row in failures(12, seed=9)]
    proved = rasteer.repair(model, tested, traffic=traffic(hidden_cases=0), **QUICK)
    assert proved.verdict["basis"] == "test"
    assert not {"unproved", "own_job", "traffic"} & set(kinds(proved))


def test_one_failure_gives_a_patch_from_one_training(model, monkeypatch):
    trainings, propose = [], Adapt.propose
    monkeypatch.setattr(Adapt, "propose", lambda *arguments: trainings.append(1) or propose(*arguments))
    result = rasteer.repair(model, failures(1), traffic=traffic(hidden_cases=0), **QUICK)
    assert (result.ship, result.fixed, len(trainings)) == ("review", 1, 1)


def test_the_reported_changes_are_those_of_plain_decoding_on_held_out_prompts(model, result):
    rows = {json.dumps(row["messages"]): row for row in traffic()}
    log = [(Prompt(messages=tuple(row["messages"])), key) for key, row in rows.items()]
    sample = sample_traffic(log, "", [Prompt(messages=tuple(failures(1)[0]["messages"][:2]))], 0)
    held_out = [rows[row.where] for row in sample.rows if row.held_out]
    edited = merged(model[0], result.patch)
    changed = sum(reply(*model, row) != reply(edited, model[1], row) for row in held_out)
    assert (result.traffic["rows"], result.traffic["changed"]) == (len(held_out), changed)
    assert [system["in_task"] for system in result.traffic["systems"]] == [True, False]


def test_review_lists_the_hidden_cases_first_as_a_task_file(model, result):
    rows = [json.loads(line) for line in (result.folder / "review.jsonl").read_text().splitlines()]
    assert len(rows) == 50
    assert {row["messages"][1]["content"] for row in rows[:4]} == set(messages(4, 3, "Paris"))
    assert {(row["before"], row["messages"][-1]["content"]) for row in rows[:4]} == {("red", "blue")}
    assert (
        rasteer.evaluate(model, result.folder / "review.jsonl", patch=result.patch, split="all").accuracy == 1
    )
    assert rasteer.load(result.folder).review == result.review


def test_a_second_run_with_reviewed_rows_does_not_answer_the_traffic_again(model, result, monkeypatch):
    from rasteer.measure import accuracy
    from rasteer.methods.adapt import whitening

    sizes, generate = [], accuracy.generate_tokens
    monkeypatch.setattr(
        accuracy, "generate_tokens", lambda r, p, *a, **k: sizes.append(len(p)) or generate(r, p, *a, **k)
    )
    monkeypatch.setattr(whitening, "_estimate", lambda *_: pytest.fail("The whitening was not reused."))
    reviewed = [json.loads(line) for line in result.review.splitlines()[:20]]
    reviewed += [chat(text, "Delhi", OTHER_SYSTEM) for text in messages(3, 4, "yes", "no")]
    again = rasteer.repair(model, failures(6) + reviewed, traffic=traffic(), **QUICK)
    assert (again.before.rows, again.after.accuracy, again.broken) == (29, 1, 0)
    assert max(sizes, default=0) < 50


def test_words_from_a_single_failure_come_with_a_caution(result):
    assert "cannot show" not in of_triggers(result.triggers)
    assert "One failure cannot show" in of_triggers(result.triggers | {"failures": 1})


def test_the_word_that_sets_the_patch_off_is_named_with_the_changed_replies(result):
    assert result.triggers["words"][0] == {"word": "paris", "failures": 6}
    for view in (repr(result), (result.folder / "report.html").read_text().partition("</header>")[0]):
        assert "paris" in view
        assert "replies change" in view
        assert "like the failures" in view


def test_a_patch_that_changes_most_replies_is_no_repair(model, tmp_path):
    contrary = [chat(text, "blue") for text in messages(8, 5, "yes")]
    result = rasteer.repair(model, contrary, traffic=traffic(), method="fit", output=tmp_path, **QUICK)
    allowed = rasteer.repair(model, failures(6), traffic=traffic(hidden_cases=40), max_changed=1, **QUICK)
    common = rasteer.repair(model, failures(6), traffic=traffic(hidden_cases=40), max_changed=0.01, **QUICK)
    assert (result.ship, result.patch) == ("no", None)
    assert allowed.repaired
    assert (common.ship, common.reason, common.patch) == ("no", "traffic", None)
    assert "--max-changed" in common.message
    assert common.review


def test_check_measures_only_prompts_that_the_patch_was_not_trained_on(model, result):
    same = rasteer.check(result.folder, model=model, traffic=traffic())
    assert (same.traffic["rows"], same.traffic["changed"]) == (
        result.traffic["rows"],
        result.traffic["changed"],
    )
    buggy = rasteer.check(result.folder, model=model, traffic=failures(30, 12))
    assert (buggy.traffic["rows"], buggy.ship) == (30, "no")
    assert "blue" in repr(buggy)


def test_without_traffic_side_effects_are_never_slight(model):
    result = rasteer.repair(model, failures(6), **QUICK)
    assert result.ship == "review"
    assert "--traffic" in repr(result)
    assert "Slight" not in repr(result)
    assert result.traffic["source"] == "prompts that the model wrote"


def test_traffic_under_another_system_prompt_says_nothing_of_the_job(model):
    result = rasteer.repair(model, failures(6), traffic=traffic()[-30:], **QUICK)
    assert "own_job" in kinds(result)


def test_users_text_in_the_traffic_stays_text_and_out_of_the_patch(result):
    marked = {"prompt": "<b>[red]\x1b", "where": "", "before": "<i>", "after": "[/]", "like_failures": False}
    shown = replace(result, traffic=result.traffic | {"examples": [marked]})
    assert "<b>[red]\\x1b" in repr(shown)
    assert "&lt;b&gt;[red]" in shown._repr_html_()
    assert "football" not in (result.folder / "patch.json").read_text()


def test_an_empty_log_is_refused_before_the_model_loads(tmp_path):
    (tmp_path / "log.jsonl").write_text("\n")
    with pytest.raises(rasteer.InputError, match=r"log\.jsonl"):
        rasteer.repair("no/such-model", failures(2), traffic=tmp_path / "log.jsonl")


def test_a_prompt_past_the_context_is_left_out_with_its_row_named(model, caplog):
    rasteer.repair(model, failures(6), traffic=[chat("x " * 400), *traffic()], steps=2, **QUICK)
    assert "1 traffic prompts are left out" in caplog.text


def logged(texts, system="s"):
    return [(Prompt(messages=tuple(chat(text, system=system)["messages"])), text) for text in texts]


def test_a_large_log_is_sampled_evenly_and_adds_the_prompts_nearest_the_failures():
    rng = random.Random(0)
    texts = [" ".join(rng.choices("abcdefghijklmnop", k=8)) + " points" * (n % 100 == 0) for n in range(6000)]
    log = logged(texts) + logged(texts[:40], "rare")
    task = [prompt for prompt, _ in logged(["my points", "more points"])]
    sample = sample_traffic(log, "log", task, 0)
    held_out = [row for row in sample.rows if row.held_out and row.in_task and not row.near]
    assert (sample.total, len(held_out)) == (6040, 400)
    assert sum("points" in row.where for row in held_out) < 12
    assert sum("points" in request(row.prompt) for row in sample.rows if row.near) > 30
    assert sum(not row.in_task for row in sample.rows) == 40
    shuffled = sample_traffic(rng.sample(log, len(log)) * 2, "log", task[:1], 0)
    guards = [[row.key for row in one.rows if not (row.near or row.held_out)] for one in (sample, shuffled)]
    assert guards[0] == guards[1]
    strict = sample_traffic(log, "log", task, 0, max_changed=0.02)
    assert sum(row.held_out and row.in_task and not row.near for row in strict.rows) == 1000


def test_a_large_log_gives_a_fresh_sample_once_held_out_prompts_are_trained_on():
    log = logged(messages(8000, 0, "yes", "no"))
    first = [row for row in sample_traffic(log, "log", [log[0][0]], 0).rows if row.held_out and not row.near]
    again = sample_traffic(log, "log", [log[0][0], first[0].prompt], 0).rows
    assert len({row.key for row in first} & {row.key for row in again if not row.near}) < len(first) / 3


def test_near_copies_share_a_part_and_cannot_crowd_out_other_prompts():
    varied = logged(messages(200, 0, "yes"))
    copies = logged([f"order {number} is late" for number in range(3000)])
    rows = sample_traffic(varied + copies, "log", [varied[0][0]], 0).rows
    orders = [(row.held_out, row.copies) for row in rows if "order" in row.where]
    assert (len(rows), len(orders), len(set(orders)), orders[0][1]) == (203, 3, 1, 3000)


SORT = "Sort each message of the customer {} into one of the four queues, and reply with its name alone."


@pytest.mark.parametrize(
    ("task", "system", "in_task"),
    [
        (["Today is 3 May."], "Today is 21 May.", True),
        ([SORT.format("Ada")], SORT.format("Bo"), True),
        (
            [f"Use these notes: {notes}" for notes in ("a b c", "d e f", "g h i")],
            "Use these notes: j k l m",
            True,
        ),
        ([SORT.format("Ada")], "Translate each message of the customer.", False),
        (["Be brief.", "Be kind."], "Be quick.", False),
    ],
)
def test_a_system_prompt_that_is_filled_in_otherwise_is_still_the_task_s(task, system, in_task):
    prompts = [logged(["x"], text)[0][0] for text in task]
    assert sample_traffic(logged(["y"], system), "log", prompts, 0).rows[0].in_task == in_task


def test_lines_of_text_are_messages_under_the_task_s_system_prompt(model, result, tmp_path):
    (tmp_path / "log.txt").write_text("\n".join(row["messages"][1]["content"] for row in traffic()[:154]))
    checked = rasteer.check(result.folder, model=model, traffic=tmp_path / "log.txt")
    assert checked.traffic["systems"] == result.traffic["systems"][:1]


def test_a_changed_prompt_that_is_much_of_the_log_calls_for_review(model, result):
    usual = [chat(text) for text in messages(60, 20, "yes", "no")]
    once, often = (
        rasteer.check(result.folder, model=model, traffic=usual + failures(1, 21) * n) for n in (1, 40)
    )
    assert (once.traffic["changed"], often.traffic["changed"]) == (1, 1)
    assert ["traffic" in kinds(checked) for checked in (once, often)] == [False, True]


def test_force_keeps_a_corrected_review_file(result, tmp_path):
    saved = result.save(tmp_path)
    (tmp_path / "review.jsonl").write_text("corrected")
    saved.save(tmp_path, force=True)
    assert (tmp_path / "earlier-1" / "review.jsonl").read_text() == "corrected"
