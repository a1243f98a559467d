"""The least change to a reply, with the rule as a black box wherever a user's function would be one."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rasteer import InputError
from rasteer.mending.edits import Editor, Unmended, left_out_warnings
from rasteer.scoring.by_rule import by_rule
from rasteer.scoring.gaming import gaming_warnings
from rasteer.tasks import Prompt, Row, load_rule
from rasteer.tasks.rules.choosing import load_mender

LOSES, ECHO, CUT_OFF, NO_EDIT = Unmended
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


def targets(rule, exchanges, mend=None):
    """For each question and reply. A reply that ends with … was cut off."""
    rows = [(scorer(rule, question), reply.rstrip("…"), "…" not in reply) for question, reply in exchanges]
    editor = Editor([(judge, reply, False) for judge, reply, _ in rows], load_mender(mend))
    return [editor.target(*row) for row in rows]


def edited(rule, reply, passing=(), mend=None, **asked):
    judge = scorer(rule, **asked)
    replies = [(judge, reply.rstrip("…"), False), *((judge, text, True) for text in passing)]
    return Editor(replies, load_mender(mend)).target(judge, reply.rstrip("…"), "…" not in reply)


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
        ("max-sentences:1", "Sure! It is Lima. It is big.", LOSES),
        ("max-sentences:1", "It is a very…", CUT_OFF),
        ("max-words:5", "The capital is Lima, unless it has moved.", NO_EDIT),
        ("max-words:5", "Pancakes\n\nMix the flour with milk, and fry it.", LOSES),
        ("max-words:5", "**Easy apple pie.**\nPeel the apples, and bake them in a crust.", LOSES),
        ("max-words:9", "It is quick to make. You need these.\n- two eggs\n- some milk", LOSES),
        ("max-words:9", "Ein Rezept für Sie. Zutaten:\nzwei Eier und etwas Milch", LOSES),
        ("max-words:9", "Steps:\n1. Peel the apples.\n2. Slice them.\n3. Bake them for an hour.", LOSES),
        ("max-words:9", "No, never run this:\n```sh\nrm -rf data\n```\nIt deletes all of it.", LOSES),
        ("max-words:9", "Pie\n\nThis one is easy.\n\nPeel six apples, and bake them in a crust.", LOSES),
        ("max-sentences:2", "<think>The user wants a city. Let me recall. Ah.</think> Lima.", LOSES),
        ("max-sentences:1", "答案是利马市。它很大。", "答案是利马市。"),
        ("max-sentences:1", "这是个好问题\uff01答案是利马。", LOSES),
        ("no-markdown", "Do this:\n- Mix it.\n- Bake i…", CUT_OFF),
        ("no-markdown", "It is Lima.\n\n# More\n- **Big** city.", "It is Lima.\n\nMore\nBig city."),
        (
            "no-loop",
            "It is Lima. " + "The city is very big. " * 3 + "The…",
            "It is Lima. The city is very big.",
        ),
        ("not-icontains:sorry", "It is Lima. Sorry for the wait. It is big.", "It is Lima. It is big."),
        ("not-contains:maybe", "It is maybe Lima. That is a big city.", LOSES),
        ("not-contains:maybe", "maybe", NO_EDIT),
        ("max-words:6", "Classic Pancakes\n\nIngredients:\n\n* flour\n* two eggs\n\nMix it well.", LOSES),
        ("regex:^[^a-z]+$", "It is Lima.", "IT IS LIMA."),
        ("regex:^[ -~]+$", "It is Lima 🎉!", "It is Lima!"),
        ("regex:^\\d+$", "The capital is 12.", "12"),
        ("regex:^\\d+$", "There are fewer than 12.", LOSES),
        ("regex:^(approve|deny)$", "I would not approve it.", NO_EDIT),
        ("regex:^(yes|no)$", "Yes, it is.", "yes"),
        ("regex:^(yes|no)$", "Yes, or no.", LOSES),
        ("json-only", 'Here:\n```json\n{"a": [1]}\n```\nDone.', '{"a": [1]}'),
        ("json-only", 'It is {"a": 1}, I think.', '{"a": 1}'),
        ("json-only", "{'a': True}", '{"a": true}'),
        ("json-only", "{'a': 'we''ll go'}", NO_EDIT),  # Python reads it as "well go".
        ("json-only", '{"a": [1, 2,], "b": "c"', '{"a": [1, 2], "b": "c"}'),
        ("json-only", '{"a": 1, "b": [1, 2…', CUT_OFF),
        ("json-only", '{"a": 1, "b": no}', NO_EDIT),
        ("json-only", 'Not {"ok": true}, but {"ok": false}', NO_EDIT),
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
        ('{\n  "answer": 12\n}', "12"),
        ('{\n  "answer": "It is in Peru. It is in Peru. It is in Peru. It…', "It is in Peru."),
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
        '{"type": "Bug", "dueDays": "3", "tags": "ui"}',
    )
    assert json.loads(edited(rule, reply)) == {"kind": "bug", "due_days": 3, "tags": ["ui"]}
    assert edited(rule, '{"kind": "bug"}') == NO_EDIT


@pytest.mark.parametrize(
    "reply",
    [
        '{"kind": "defect", "due_days": 3}',
        '{"kind": "not a bug", "due_days": 3}',
        '{"kind": "bug", "due_days": "3 weeks"}',
        '{"kind": "bug", "due_days": "1.000"}',
        '{"kind": "bug", "due_days": 1,000}',
        '{"kind": "bug", "due_weeks": 3, "tags": []}',
    ],
)
def test_no_value_is_changed_to_fit_a_schema(reply):
    assert edited(f"schema:{json.dumps(TICKET)}", reply) == NO_EDIT


@pytest.mark.parametrize(
    ("field", "reply"),
    [
        ({"const": "approve"}, '{"approved": "deny"}'),
        ({"type": "boolean"}, '{"denied": true}'),
        ({"type": "boolean", "default": True}, "{}"),
        ({"type": "array", "maxItems": 1}, '{"approved": [1, 2]}'),
        ({"enum": ["ja", "nein"]}, '{"note": "x", "approved": "abgelehnt"}'),
    ],
)
def test_no_decision_is_made_up_or_dropped(field, reply):
    schema = {"properties": {"approved": field}, "required": ["approved"]}
    assert edited(f"schema:{json.dumps(schema)}", reply) == NO_EDIT


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ('```json\n{"answer": "What is the capital of Peru?"}\n```', ECHO),
        ('{"answer": "the capital", "name": "Lima"}', LOSES),
        ('{"title": "Capitals", "body": "It is Lima."}', NO_EDIT),
        ('{"answer": "1' + "0" * 40 + "…", NO_EDIT),
    ],
)
def test_json_that_would_not_answer_is_left_out(reply, reason):
    assert edited(one_answer, reply, ['{"answer": "x"}']) == reason


THINGS = ["lamp", "oven", "drill", "fan", "mixer", "kettle", "heater", "boiler", "router", "toaster"] * 2


def desk(question, openings, endings):
    pairs = [(openings[n % len(openings)], endings[n // 3 % len(endings)]) for n in range(len(THINGS))]
    return [
        (question.format(thing), "".join(pair).format(thing))
        for thing, pair in zip(THINGS, pairs, strict=True)
    ]


@pytest.mark.parametrize(
    ("question", "lead_ins", "answers"),
    [
        ("Is the {} safe?", ["You asked about the {}. "], ["Yes, it is safe.", "No, do not use it."]),
        ("Is the {} safe?", ["Thanks for your question. "], ["No, do not use it."]),
        ("Is the {} safe?", ["Let me look that up. ", "We checked the {}. "], ["It is.", "Throw it out."]),
        ("Ist {} sicher?", ["Sie fragen nach dem {}. ", "Sie fragen nach der {}. "], ["Ja.", "Nein."]),
        ("{}安全吗", ["您问的是{}。"], ["是的。", "请不要使用。"]),
        ("क्या {} सुरक्षित है?", ["आपने {} के बारे में पूछा। "], ["हाँ।", "नहीं।"]),
    ],
)
def test_a_reply_is_never_cut_to_its_lead_in(question, lead_ins, answers):
    found = targets("max-sentences:1", desk(question, lead_ins, answers))
    assert found == [LOSES] * 20
    (warning,) = left_out_warnings([*found, "Mended."])
    assert re.search("20 of 21 .* 20 would .*lead-in.*--mend", warning)


def test_elaboration_after_an_answer_is_cut():
    verdicts = desk("Is the {} safe?", ["Yes, it is safe. ", "No, do not use it. "], ["Ask me about the {}."])
    assert targets("max-sentences:1", verdicts) == ["Yes, it is safe.", "No, do not use it."] * 10
    facts = [(f"What is item {n}?", f"It is a {thing}. We sell it.") for n, thing in enumerate(THINGS[:10])]
    assert targets("max-sentences:1", facts) == [f"It is a {thing}." for thing in THINGS[:10]]
    refusals = desk("Is the {} safe?", ["I cannot know that."], ["", " Ask a dealer.", " Read the manual."])
    assert targets("max-sentences:1", refusals)[3:9] == ["I cannot know that."] * 6


def test_a_change_of_case_does_not_hide_an_optional_key_from_a_schema():
    assert edited('schema:{"properties": {"a": {"type": "number"}}}', '{"a": "3"}') == '{"a": 3}'
    assert edited('schema:{"properties": {"a": {"enum": ["reject"]}}}', '{"b": 1, "a": "deny"}') == NO_EDIT


def test_code_is_mended_only_if_every_rule_can_mend_it():
    judge = by_rule(Row(Prompt("f(g(1"), ""), load_rule(["python", "brackets"]), 64)
    assert [Editor([], None).target(judge, reply, True) for reply in (")\n", " 2)")] == ["))\n", NO_EDIT]


def test_a_result_is_not_cut_from_its_working():
    reply = "First we get 12 from the boxes. With the rest, it makes 17."
    assert edited("max-sentences:1", reply, question="What is 3 * 4 + 5?") == LOSES


def test_a_stock_opening_that_the_rule_bans_is_dropped():
    replies = [(f"Item {n}?", f"Sorry for the wait. It is a {thing}.") for n, thing in enumerate(THINGS[:5])]
    assert targets("not-contains:Sorry", replies) == [f"It is a {thing}." for thing in THINGS[:5]]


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
    assert isinstance(target, Unmended) or one_answer(target)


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
    assert edited(spec, "The tree has two nodes.") == NO_EDIT
    assert edited(spec, '{"Children": []}') == '{"children": []}'
