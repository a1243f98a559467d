"""Judging a repair's changed replies settles `ship`, with few questions and without a model."""

import json
import random
from dataclasses import replace
from itertools import count, product
from pathlib import Path
from string import ascii_lowercase

import pytest

import rasteer
from rasteer.commands.review.judging import Judging, judge
from rasteer.measure.traffic.kinds import Compared, changes_among, reply_kinds
from rasteer.selection.bounds import most_positives, outnumbers, rows_to_show, upper_bound
from rasteer.selection.standing import Judged
from rasteer.selection.verdict import Measurements, decide
from rasteer.tasks import Prompt, load_task
from rasteer.tasks.calls import Call, shown_turn, turn_of

STORED = rasteer.load(Path(__file__).parents[1] / "samples/format-2/traffic")
WORDS = ["".join(letters) for letters in product(ascii_lowercase, repeat=3)]
# Whether the old and the new reply are right.
EFFECTS = {"fixed": (False, True), "broken": (True, False), "fine": (True, True), "wrong": (False, False)}
TYPICAL = {
    "set_timer": {"same": 11, "fixed": 14, "broken": 1, "wrong": 3},
    "get_weather": {"same": 90, "fixed": 33, "broken": 1, "wrong": 5},
    "play_music": {"same": 95, "fixed": 8, "broken": 1, "wrong": 1},
    "prose": {"same": 24, "fine": 12, "wrong": 1},
}


def saved(folder, kinds, seed=0, **flags):
    """A repair whose sample has so many replies of each kind and effect. Each prompt names its effect."""
    compared, words = [], iter(WORDS)
    for kind, effects in kinds.items():
        for effect in (effect for effect, rows in effects.items() for _ in range(rows)):
            word = next(words)
            prompt = Prompt(messages=({"role": "user", "content": f"{effect} {word}"},))
            before = turn_of(f"old {word}") if kind == "prose" else turn_of("", [Call(kind, {"x": "old"})])
            after = None if effect == "same" else turn_of(f"new {word}")
            compared.append(Compared(prompt, "log", before, after, "job", f'"{kind}"', sampled=True, **flags))
    calm = {"kl": 0.001, "everyday": [], "facts": None, "generation": None, "over_production": None}
    result = replace(
        STORED,
        **calm,
        traffic=None,
        caveats=[],
        verdict=STORED.verdict | {"basis": "train", "rows": 12, "errors": 6},
        changes=changes_among(compared, seed),
    )
    return result.judged().save(folder).folder


def truth(messages, reply):
    if shown_turn(reply) == "a correction":
        return True
    effect = messages[-1]["content"].split()[0]
    return EFFECTS[effect]["new" in shown_turn(reply)] or ("a correction" if effect == "wrong" else False)


@pytest.mark.parametrize("seed", range(4))
def test_a_typical_repair_gets_yes_before_every_change_is_read(tmp_path, seed):
    folder = saved(tmp_path, TYPICAL, seed)
    assert [reason["kind"] for reason in rasteer.load(folder).reasons] == ["unproved", "traffic"]
    result = judge(folder, truth, 80)
    assert (result.ship, result.standing["judged"] < 80) == ("yes", True)
    assert (
        f"{result.standing['judged']} of 80 changed replies were judged, by {truth.__module__}:truth"
        in result.message
    )
    assert json.loads((folder / "patch.json").read_text())["ship"] == rasteer.load(folder).ship == "yes"
    assert "review before shipping" not in (folder / "report.html").read_text()
    assert (result.patch.details["reasons"], result.patch.id) == ([], STORED.patch.id)


@pytest.mark.parametrize(
    ("kinds", "ship", "most_questions"),
    [
        ({"a": {"same": 900, "fixed": 30}}, "yes", 7),
        ({"a": {"same": 700, "fixed": 300}}, "yes", 40),
        ({"a": {"same": 300, "fixed": 6}}, "review", 6),
        ({"a": {"same": 45, "fixed": 13}}, "review", 13),
        ({"a": {"same": 200, "fixed": 5, "broken": 90}}, "no", 12),
        ({"a": {"same": 900, "fixed": 30}, "rare": {"broken": 2}}, "review", 32),
        ({"a": {"same": 900, "fixed": 30}, "rare": {"broken": 6}}, "no", 32),
        ({"a": {"same": 900, "fixed": 30}, "rare": {"same": 10, "broken": 2}}, "yes", 32),
        ({"a": {"same": 900}, "rare": {"same": 1, "fixed": 14, "broken": 1}}, "review", 15),
        ({"a": {"same": 900, "fixed": 30}, "rare": {"same": 34, "broken": 6}}, "review", 36),
        ({"a": {"same": 200, "fixed": 88, "broken": 12}}, "review", 100),
    ],
)
def test_judging_stops_once_the_word_is_settled(tmp_path, kinds, ship, most_questions):
    result = judge(saved(tmp_path, kinds), truth)
    assert (result.ship, result.standing["judged"] <= most_questions) == (ship, True), result.standing
    assert rasteer.Patch.load(tmp_path).details["ship"] == ship
    assert ("that the patch breaks" in repr(result)) == bool(result.standing["broken"])
    assert "rare" not in (tmp_path / "patch.json").read_text()


def test_skips_clear_nothing_and_trained_prompts_show_no_gain(tmp_path):
    skipped = judge(saved(tmp_path / "a", TYPICAL), lambda messages, reply: None)
    assert (skipped.ship, skipped.standing["skipped"]) == ("review", 80)
    trained = judge(saved(tmp_path / "b", {"a": {"fixed": 80}}, trained=True), truth)
    assert [reason["kind"] for reason in trained.reasons] == ["unproved"]


def test_under_a_rule_a_wrong_new_reply_is_broken_though_the_old_one_failed(tmp_path):
    assert judge(saved(tmp_path, {"a": {"same": 60, "wrong": 40}}, broke_rule=True), truth).ship == "no"


def test_a_reviewer_that_always_writes_the_right_reply_confirms_one_that_equals_it(tmp_path):
    folder = saved(tmp_path, {"a": {"same": 900, "fixed": 30}})
    assert judge(folder, lambda messages, reply: f"new {messages[0]['content'][-3:]}").ship == "yes"


def test_a_reviewer_that_rewords_all_prose_clears_no_change(tmp_path):
    folder = saved(tmp_path, {"prose": {"same": 100, "broken": 30}})
    standing = judge(folder, lambda messages, reply: "my own words").standing
    assert (standing["skipped"], standing["most_broken"]) == (30, 30)


def test_a_new_reply_that_did_not_end_is_not_known_to_be_right(tmp_path):
    result = judge(saved(tmp_path, {"a": {"same": 100, "fine": 20, "fixed": 10}}, cut=("after",)), truth)
    assert (result.ship, result.standing["skipped"], result.standing["fixed"]) == ("review", 20, 0)


def of_job(job, same, changed, sampled=True):
    prompts = [Prompt(f"{job} {word}") for word in WORDS[: same + changed]]
    afters = [None] * same + [turn_of("new")] * changed
    pairs = zip(prompts, afters, strict=True)
    return [Compared(one, "log", turn_of("old"), after, job, "", sampled=sampled) for one, after in pairs]


def ship_of(compared, judged_broken):
    changes = changes_among(compared, 0)
    judgements = [{"id": one["id"], "before": True, "after": False, "by": "me"} for one in changes["replies"]]
    standing = Judged(changes, judgements * judged_broken, 0.05).standing
    verdict = {"basis": "dev", "rows": 150, "errors": 50, "fixed": 50, "broken": 0}
    coverage = {"one_answer": False, "new_task": False}
    return decide(Measurements(verdict=verdict, coverage=coverage, standing=standing | {"broken": 0}))[0]


def test_right_rows_do_not_excuse_another_job_s_unjudged_changes():
    assert [ship_of(of_job("a", 30, 0) + of_job("b", 180, n, False), False) for n in (0, 20)] == [
        "yes",
        "review",
    ]


def test_a_quiet_job_does_not_dilute_the_harm_in_one_that_may_be_most_of_the_log():
    assert [ship_of(of_job("a", 200 - n, n) + of_job("b", 200, 0), True) for n in (3, 10)] == [
        "yes",
        "review",
    ]


def test_one_request_from_many_named_users_counts_once():
    chats = [
        ({"role": "system", "content": f"For {word}."}, {"role": "user", "content": "hi"})
        for word in WORDS[:99]
    ]
    compared = [
        Compared(Prompt(messages=one), "", turn_of("a"), turn_of("b"), "job", "", sampled=True)
        for one in chats
    ]
    changes = changes_among(compared, 0)
    assert (changes["rows"], len(changes["replies"]), changes["copies"]) == (1, 1, 99)


def test_judging_goes_on_after_an_editor_has_dropped_the_last_newline(tmp_path):
    judge(saved(tmp_path, TYPICAL), truth, 2)
    file = tmp_path / "judgements.jsonl"
    file.write_text(file.read_text().rstrip())
    judge(tmp_path, truth, 1)
    assert len(rasteer.load(tmp_path).judgements) == 3


def test_answers_outlast_a_failure_and_judging_goes_on_from_them(tmp_path):
    folder, calls = saved(tmp_path / "a", TYPICAL), count()

    def failing(messages, reply):
        return truth(messages, reply) if next(calls) < 20 else 1 / 0

    with pytest.raises(rasteer.InputError, match="ZeroDivisionError"):
        judge(folder, failing)
    assert rasteer.load(folder).standing["judged"] == 10
    assert judge(folder, truth, 5).standing["judged"] == 15
    whole = judge(saved(tmp_path / "b", TYPICAL), truth)
    assert judge(folder, truth).standing | {"judges": []} == whole.standing | {"judges": []}
    rows = load_task(folder / "judged.jsonl").rows
    assert len(rows) == whole.standing["judged"]
    assert all(row.answer == "a correction" or truth(row.prompt.messages, row.answer) is True for row in rows)


def test_a_page_can_ask_blind_and_take_an_answer_back(tmp_path):
    judging, firsts = Judging(saved(tmp_path, TYPICAL)), set()
    for _ in range(12):
        question = judging.next()
        firsts.add("new" in shown_turn(question.replies[0]))
        judging.record(question, (True, True))
    judging.undo()
    again = Judging(tmp_path)
    assert (firsts, again.next(), again.result.standing["judged"]) == ({False, True}, question, 11)
    assert not (tmp_path / "judgements.jsonl").stat().st_mode & 0o077


def test_a_new_repair_keeps_the_judgements_of_the_one_that_it_replaces(tmp_path):
    unjudged = rasteer.load(saved(tmp_path, TYPICAL))
    judge(tmp_path, truth, 3)
    unjudged.save(tmp_path, force=True)
    assert [len(rasteer.load(folder).judgements) for folder in (tmp_path, tmp_path / "earlier-1")] == [0, 3]


def test_a_folder_with_nothing_to_judge_says_why(tmp_path):
    with pytest.raises(rasteer.InputError, match="--traffic"):
        Judging(STORED.save(tmp_path).folder)


def test_the_sizes_that_the_docs_give():
    assert [rows_to_show(limit) for limit in (0.05, 0.02, 0.01)] == [59, 149, 299]
    assert [next(wins for wins in count() if outnumbers(wins, losses)) for losses in range(3)] == [7, 10, 12]


def test_a_patch_at_the_limit_seldom_passes_though_the_user_stops_at_the_best_moment():
    rng, passed, allowed = random.Random(0), 0, max(n for n in range(300) if upper_bound(n, 300) <= 0.05)
    for _ in range(2000):
        broken = sum(rng.random() < 0.05 for _ in range(300))
        order = rng.sample(range(80), 80)
        found = [sum(place < broken for place in order[:drawn]) for drawn in range(81)]
        moments = (
            drawn for drawn in range(81) if found[drawn] <= allowed and (drawn == 80 or order[drawn] < broken)
        )
        passed += any(most_positives(80, drawn, found[drawn]) <= allowed for drawn in moments)
    assert 0.02 < passed / 2000 <= 0.05


def test_kinds_are_tools_recurring_texts_and_recurring_openings():
    turns = [turn_of("", [Call("find", {"id": n})]) for n in range(2)]
    turns += map(turn_of, ["fraud", "Fraud.", "once", *(f"I am so sorry, {word}" for word in WORDS[:5])])
    turns += (turn_of(json.dumps({"why": word, "ok": word < "aac", "by": "me"})) for word in WORDS[:4])
    kinds = reply_kinds(list(zip(WORDS, turns, strict=False)))
    assert [kinds.index(kind) for kind in kinds] == [0, 0, 2, 2, 4, 5, 5, 5, 5, 5, 10, 10, 12, 12]
