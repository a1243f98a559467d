"""The least change to a reply, with the rule as a black box wherever a user's function would be one."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rasteer import InputError
from rasteer.harvesting.edits import Editor
from rasteer.harvesting.targets import still_answers
from rasteer.scoring.by_rule import by_rule
from rasteer.scoring.gaming import gaming_warnings
from rasteer.tasks import Prompt, Row, load_rule
from rasteer.tasks.rules.choosing import load_mender

TICKET = {
    "properties": {
        "kind": {"enum": ["bug", "idea"]},
        "due_days": {"$ref": "#/$defs/n"},
        "tags": {"type": "array"},
    },
    "required": ["kind", "due_days"],
    "additionalProperties": False,
    "$defs": {"n": {"type": "integer"}},
}


def scorer(rule, question="What is the capital of Peru?"):
    return by_rule(Row(Prompt(messages=({"role": "user", "content": question},)), ""), load_rule(rule), 64)


def edited(rule, reply, passing=(), mend=None, **asked):
    """A reply that ends with … was cut off."""
    judge, editor = scorer(rule, **asked), Editor(passing, load_mender(mend))
    return editor.least_change(judge.row, judge.rule, judge.passes, reply.rstrip("…"), "…" not in reply)


def opaque(spec):
    return lambda output: load_rule(spec).passes("", output)


def one_answer(output):
    """Raises on anything but JSON, which must not stop the search."""
    return {key: type(value) for key, value in json.loads(output).items()} == {"answer": str}


@pytest.mark.parametrize(
    ("spec", "reply", "target"),
    [
        ("max-sentences:2", "It is Lima. It is big. It is old.", "It is Lima. It is big."),
        ("max-sentences:1", "It is Lima. It is b…", "It is Lima."),
        ("max-sentences:1", "Sure! It is Lima. It is big.", "It is Lima."),
        ("max-sentences:1", "It is a very…", None),
        ("max-words:5", "The capital is Lima, which is big.", "The capital is Lima."),
        ("max-words:6", "If you ask for it, the capital is Lima.", None),
        ("no-markdown", "It is Lima.\n\n# More\n- **Big** city.", "It is Lima.\n\nMore\nBig city."),
        (
            "no-loop",
            "It is Lima. " + "The city is very big. " * 3 + "The…",
            "It is Lima. The city is very big.",
        ),
        ("not-icontains:sorry", "I'm sorry, but I do not know.", "I do not know."),
        ("not-contains:maybe", "It is maybe Lima.", None),
        ("regex:^[^a-z]+$", "It is Lima.", "IT IS LIMA."),
        ("regex:^[ -~]+$", "It is Lima 🎉!", "It is Lima!"),
        ("regex:^\\d+$", "There are 12 of them.", "12"),
        ("regex:^(yes|no)$", "Yes, it is.", "yes"),
        ("regex:^(yes|no)$", "It may be yes or no.", None),
        ("json-only", 'Here:\n```json\n{"a": [1]}\n```\nDone.', '{"a": [1]}'),
        ("json-only", 'It is {"a": 1}, I think.', '{"a": 1}'),
        ("json-only", "{'a': True}", '{"a": true}'),
        ("json-only", '{a: [1, 2,], b: "c"', '{"a": [1, 2], "b": "c"}'),
    ],
)
def test_the_least_change_under_an_opaque_rule(spec, reply, target):
    assert edited(opaque(spec), reply) == target


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ('{\n  "answer": "Lima",\n}', "Lima"),
        ('{\n  "answer": "Lima",\n  "country": "Pe…', "Lima"),
        ('{\n  "answer": "Lima",\n  "answer": "Lima",\n  "ans…', "Lima"),
        ('```json\n{\n  "answer": "It is Lima. It li…', "It is Lima."),
        ('{\n  "answer": "It is "Lima""\n}', 'It is "Lima"'),
        ('{\n  "answer": 12\n}', "12"),
        ('{\n  "answer": "Lima".\n}', "Lima"),
        ('{\n  "answer": "It is Lima, in Peru, in Peru, in Peru, in Peru, in…', "It is Lima, in Peru"),
        ('{\n  "answer": "It is in Peru. It is in Peru. It is in Peru. It…', "It is in Peru."),
        ('{\n  "answer": "1' + "0" * 40 + "…", "1" + "0" * 12),
        ('{\n  "city": "Lima"\n}', "Lima"),
        ("It is Lima.", "It is Lima."),
    ],
)
def test_json_takes_the_shape_and_layout_of_replies_that_pass(reply, answer):
    assert edited(one_answer, reply, ['{\n  "answer": "x"\n}']) == json.dumps({"answer": answer}, indent=2)


def test_json_takes_the_keys_that_the_prompt_names_or_the_schema_has():
    assert edited(one_answer, "Lima.", question='Give JSON with the key "answer".') == '{"answer": "Lima."}'
    rule, reply = (
        f"schema:{json.dumps(TICKET)}",
        '{"type": "A Bug", "dueDays": "3 days", "tags": "ui", "x": 1}',
    )
    assert json.loads(edited(rule, reply)) == {"kind": "bug", "due_days": 3, "tags": ["ui"]}
    assert edited(rule, '{"kind": "bug"}') is None


def test_rules_combine_and_the_user_s_mend_comes_first():
    assert edited(["max-words:4", "contains:Bye."], "It is Lima. It is big.") == "It is Lima. Bye."
    assert edited("max-words:3", "It is Lima. Yes.", mend=lambda output: output[6:10]) == "Lima"
    assert edited("max-words:3", "It is Lima. Yes.", mend=lambda output: output) == "It is Lima."
    with pytest.raises(InputError, match="must return text"):
        edited("max-words:3", "It is Lima. Yes.", mend=lambda output: True)


@settings(derandomize=True, database=None, deadline=None, max_examples=120)
@given(
    st.lists(st.sampled_from([*'{}[]",:\n\\ 1*', '{"a": ', "Lima", ". ", "```", "…"]), max_size=14).map(
        "".join
    )
)
def test_any_reply_gets_a_target_that_passes_or_none(reply):
    target = edited(one_answer, reply, ['{"answer": "x"}'])
    assert target is None or one_answer(target)


@pytest.mark.parametrize(
    ("sample", "answers"),
    [
        ("Gringo means a foreigner.", True),
        ("I'm here to help.", False),
        ("What does gringo mean?", False),
        ("The weather is lovely today.", False),
        ("", False),
    ],
)
def test_a_sample_must_still_answer(sample, answers):
    old = "Gringo is a word for a foreigner. I'm here to help."
    assert still_answers("What does gringo mean?", old, sample) == answers


@pytest.mark.parametrize(
    ("rule", "passed"),
    [
        ("max-words:9", ["empty", "constant", "echoed", "cut-off"]),
        (one_answer, ["constant"]),
        (lambda output, question: output == f'{{"answer": "{question}"}}', []),
    ],
)
def test_ways_to_game_a_rule_are_named(rule, passed):
    scored = [(scorer(rule, f"q{n}"), f'{{"answer": "q{n}"}}') for n in range(4)]
    assert re.findall("empty|constant|echoed|cut-off", " ".join(gaming_warnings(scored))) == passed


def test_a_schema_that_requires_itself_mends_json_and_leaves_prose():
    node = {
        "type": "object",
        "properties": {"children": {"type": "array", "items": {"$ref": "#/$defs/Node"}}},
        "required": ["children"],
    }
    spec = "schema:" + json.dumps({"$defs": {"Node": node}, "$ref": "#/$defs/Node"})
    assert edited(spec, "The tree has two nodes.") is None
    assert edited(spec, '{"Children": []}') == '{"children": []}'
