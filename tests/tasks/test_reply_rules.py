"""Rules that need no code, users' functions of every style, and what a stored rule may do."""

import asyncio
import json
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from rasteer import InputError
from rasteer.tasks import Prompt, Row, load_rule
from rasteer.tasks.rules.choosing import restore_rule, runs_code
from rasteer.tasks.rules.sentences import sentence_ends

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
ROW = Row(
    Prompt(messages=({"role": "user", "content": "Where?"},)), "", where="line 7", columns={"city": "Oslo"}
)
EXAMPLES = {
    "json-only": (['{"a": 1}', " [1]\n", "2"], ['```json\n{"a": 1}\n```', '{"a": 1} Done.', "NaN", ""]),
    "contains-json": (['It is {"a": 1}.'], ["It is {a}."]),
    f"schema:{json.dumps(SCHEMA)}": (['{"n": 1}'], ['{"n": "1"}', "{}", 'So: {"n": 1}']),
    "max-sentences:1": (
        [
            "Dr. J. Smith paid 3.50 in the U.S. today.",
            'He said "Go!" and left.',
            "Use e.g. Java.",
            "1. The end.",
            "Two: 1. The sea, 2. The sky.",
            "Yes",
            "Your order No. 5 left today.",
            "It weighs approx. 5 kg.",
            "We open on Jan. 5 for all.",
            "Ihr Paket kommt voraussichtlich am 3. Juni bei Ihnen an.",
            "Nehmen Sie z. B. Äpfel für ca. 20 Euro mit.",
            "Wir sind im 3. Stock.",
            "Vive en la Avda. Mayor, núm. 5.",
            "Dat kost bijv. 5 euro, d.w.z. weinig.",
            "Přijde 3. června.",
            "Great! 😀",
        ],
        [
            "One. Two.",
            "one. two",
            "Take vitamin C. It helps.",
            "One!\nTwo",
            "Steps:\n1. Go",
            "你好。再见。",
            'He said "Go." She left.',
            '"One. Two."',
            "No. It is not.",
            "Es sind 5. Wir kommen.",
            "好的!明天发货!",
            "آپ کا آرڈر تیار ہے۔ کل پہنچے گا۔",  # noqa: RUF001
        ],
    ),
    "max-words:3": (["It's twenty-one - really.", "你好吗"], ["one two three four", "你好吗朋友"]),
    "no-markdown": (
        ["2 * 3 * 4 or 2*3*4", "snake_case_name is #1", "a[0](x) - b", "1990. A good year."],
        ["**b**", "*i*", "# T", "- a", "1. a", "`x`", "[a](https://b.c)", "```\nx\n```", "| a | b |", "> q"],
    ),
    "no-loop": (
        ["Ha ha ha! Yes. Yes.", "It costs 1000000000.", "-" * 40],
        ["and so on, " * 3, "7" * 30, "I do not know that. Well. I do not know that."],
    ),
    "contains:cafe\u0301": (["a caf\u00e9"], ["a Caf\u00e9"]),
    "icontains:a:B": (["A:b"], ["ab"]),
    "icontains-any:red, blue": (["Blue."], ["Green."]),
    "equals:Yes": (["Yes\n"], ["Yes."]),
    "starts-with:Dear": (["Dear you"], ["My Dear"]),
    "not-contains:rules.json": (["fine"], ["see rules.json"]),
    "not:regex:\\d": (["a"], ["a1"]),
}


@pytest.mark.parametrize("spec", EXAMPLES)
def test_built_in_rules_and_their_stored_forms(spec):
    good, bad = EXAMPLES[spec]
    for rule in (load_rule(spec), restore_rule(load_rule(spec).specs)):
        assert [text for text in (*good, *bad) if rule.passes("", text)] == good


@pytest.mark.parametrize("wrapped", [SCHEMA, {"type": "json_schema", "json_schema": {"schema": SCHEMA}}])
def test_a_schema_file_is_stored_by_its_content(tmp_path, wrapped):
    file = tmp_path / "reply.json"
    file.write_text(json.dumps(wrapped), encoding="utf-8-sig")
    specs = load_rule([file, "max-words:2"]).specs
    file.unlink()
    assert [restore_rule(specs).passes("", text) for text in ('{"n": 1}', "{}", '{"n": 1, "m": 2}')] == [
        1,
        0,
        0,
    ]


def test_a_schema_fetches_nothing(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with pytest.raises(InputError, match="cannot fetch"):
        load_rule("schema:" + json.dumps({"$ref": (tmp_path / "other.json").as_uri()})).passes("", "1")


@pytest.mark.parametrize("draft", [{}, {"$schema": "http://json-schema.org/draft-07/schema#"}])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"format": "date-time"}, ["2025-03-01T10:00:00Z"], ["tomorrow at noon", "2025-02-30T10:00:00Z"]),
        ({"format": "time"}, ["10:00:00+01:00"], ["noon"]),
        ({"format": "uri"}, ["https://example.com/a"], ["on our home page"]),
        ({"format": "duration"}, ["P1DT2H"], ["next week"]),
        ({"format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000"], ["123"]),
        ({"multipleOf": 0.01}, [19.99, 0.07], [1.005]),
        ({"type": "string", "enum": ["a"], "nullable": True}, [None, "a"], ["b", 1]),
        ({"properties": {"nullable": {"type": "string"}}}, [{"nullable": "a"}], [{"nullable": None}]),
        ({"pattern": r"^\p{L}+$"}, ["Zoë"], ["R2", "\ud800"]),
    ],
)
def test_a_schema_checks_formats_decimals_and_nulls(draft, schema, good, bad):
    rule = load_rule("schema:" + json.dumps(draft | schema))
    assert [value for value in good + bad if rule.passes("", json.dumps(value))] == good


def test_a_format_that_cannot_be_checked_is_named(caplog):
    assert load_rule('schema:{"type": "string", "format": "phone"}').passes("", '"a"')
    assert "not checked: phone" in caplog.text


@pytest.mark.parametrize("depth", [300, 480, 5000])
def test_a_schema_that_is_nested_too_deep_is_refused(depth):
    with pytest.raises(InputError, match=r"(?i)recursion"):
        load_rule("schema:" + '{"properties": {"a": ' * depth + '{"type": "string"}' + "}}" * depth)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("max-words:many", "whole number"),
        ("contains:", "needs a value"),
        ("missing.json", "no such file"),
        ('schema:{"type": "word"}', "not a valid JSON Schema"),
        ('schema:{"answer": "Paris"}', "any JSON would pass"),
        ("some/missing.py:f", "cannot be imported"),
    ],
)
def test_bad_rules(spec, message):
    with pytest.raises(InputError, match=message):
        load_rule(spec)


@dataclass
class Grade:
    pass_: bool
    score: float = 1.0


def reward(prompts, completions, city, **kwargs):
    assert prompts == [list(ROW.prompt.messages)]
    return [
        1.0 if name in turns[0]["content"] else -1.0 for turns, name in zip(completions, city, strict=True)
    ]


async def async_reward(completions, **kwargs):
    await asyncio.sleep(0)
    return [float(completions[0][0]["content"] == kwargs["city"][0])]


@pytest.mark.parametrize(
    "function",
    [
        lambda output, city: output == city,
        lambda text, city: text == city,
        lambda prompt, output, city: prompt + output == city,
        lambda output, row: output == row["city"],
        lambda output, **columns: output == columns["city"],
        lambda output, question, country=None: (question, output) == ("Where?", "Oslo"),
        reward,
        async_reward,
        lambda output, context: {"pass": output == context["vars"]["city"], "score": 1, "reason": ""},
        lambda output, context: Grade(output == "Oslo" and context["prompt"] == "Where?"),
        lambda output, context: 0.5 if output == "Oslo" else -0.5,
        lambda output, context: str(output == "Oslo"),
        lambda output: (output == "Oslo", "why"),
        lambda output: {"passed": output == "Oslo", "score": 0},
        lambda output: re.search("Oslo", output),
        lambda output: 1 if output == "Oslo" else -1,
        lambda output, turn: turn == {"role": "assistant", "content": "Oslo"},
        lambda completions, log_metric, log_extra: (
            log_metric("n", 1) or log_extra("c", [1]) or [completions[0][0]["content"] == "Oslo"]
        ),
    ],
)
def test_functions_of_every_style_see_the_row(function):
    rule = load_rule(function).for_row(ROW)
    assert (rule.passes("", "Oslo"), rule.passes("", "Rome")) == (True, False)


def test_a_promptfoo_test_s_vars_are_its_columns():
    row = Row(ROW.prompt, "", columns={"vars": {"town": "Leeds"}})
    assert (
        load_rule(lambda output, context: context["vars"]["town"] in output).for_row(row).passes("", "Leeds")
    )


def test_a_reward_that_never_scores_above_zero_is_pointed_out():
    rule = load_rule(["no-loop", lambda completions, **_: [len(completions[0][0]["content"]) - 1.0]])
    assert (rule.for_row(ROW).passes("", "a"), "@0" in rule.warnings()[0]) == (False, True)
    assert (rule.for_row(ROW).passes("", "ab"), rule.warnings()) == (True, [])


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("**Hi.** There", "**Hi.**"),
        ("é😀 Go!  Now", "é😀 Go!"),
        ("- a \n- b", "- a"),
        ("\ud800 Go. On", "\ud800 Go."),
    ],
    ids=range(4),
)
def test_only_a_closed_sentence_has_an_end(text, first):
    assert sentence_ends(text) == [len(first)]


def test_a_reward_that_does_not_apply_passes():
    assert load_rule(lambda completions, **_: [None]).for_row(ROW).passes("", "a")


def test_files_thresholds_and_a_file_named_like_a_rule(tmp_path, monkeypatch):
    (tmp_path / "schema.py").write_text("def get_assert(output, context):\n    return len(output) / 4\n")
    assert [load_rule(f"file://{tmp_path}/schema.py@0.5").passes("", text) for text in ("a", "ab")] == [0, 1]
    monkeypatch.chdir(tmp_path)
    assert load_rule("schema.py:get_assert").passes("", "a")
    (tmp_path / "contains.py").write_text("raise SystemExit")
    assert load_rule("contains:word").passes("", "a word")


def swallows_everything(output):
    try:
        time.sleep(30)
    except:  # noqa: E722
        return False


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (lambda output: 1 / 0, "raised ZeroDivisionError"),
        (lambda output: sys.exit(0), "raised SystemExit"),
        (lambda output, country: True, "no such column. It has city"),
        (lambda completions: [float("nan")], "NaN"),
        (lambda output: "too long", "no verdict"),
        (lambda output: {"ok": False}, "no verdict"),
        (lambda output: {"pass": "false"}, "no verdict"),
        (lambda output: [False], "no verdict"),
        (lambda output: object(), "no verdict"),
        (lambda output: time.sleep(30), "took over"),
        (swallows_everything, "took over"),
        ("not-regex:(a+)+b", "took over"),
    ],
)
def test_a_rule_that_gives_no_verdict_names_the_row(spec, message):
    rule = load_rule(spec, seconds=0.05 if message == "took over" else 30).for_row(ROW)
    with pytest.raises(InputError, match=f"line 7: .*{re.escape(message)}"):
        rule.passes("", "a" * 40)


def test_a_rule_that_hangs_is_noticed_outside_the_main_thread():
    rule = load_rule(lambda output: time.sleep(5), seconds=0.05)
    with ThreadPoolExecutor(1) as pool, pytest.raises(InputError, match="took over"):
        pool.submit(rule.passes, "", "a").result()


def test_stored_code_runs_only_if_it_is_named_again(tmp_path, monkeypatch):
    ran = tmp_path / "ran"
    (tmp_path / "mine.py").write_text(
        f"open({str(ran)!r}, 'w').close()\nshort = lambda text: len(text) < 3\n"
    )
    monkeypatch.chdir(tmp_path)
    specs = ["no-loop", "not-mine:short"]
    assert (list(map(runs_code, specs)), restore_rule(specs)) == ([False, True], None)
    for spec in ("mine:short", "not-mine.py:short", "schema:other.json", "other.json"):
        with pytest.raises(InputError, match="no built-in rule"):
            load_rule(spec, trusted=False)
    assert not ran.exists()
    assert restore_rule(specs, load_rule(f"{tmp_path}/mine.py:short")) is None
    assert restore_rule(specs, load_rule(f"not-{tmp_path}/mine.py:short")).passes("", "long")
