"""`generate` and `explain` take a row of a file, with its tools and earlier turns."""

import json

import pytest
from plain import greedy
from tiny import CHAT_TEMPLATE, tiny_model, tiny_tokenizer

import rasteer

TOKENIZER = tiny_tokenizer(
    chat_template="{% for t in tools or [] %}{{ t.function.name }}{% endfor %}" + CHAT_TEMPLATE
)
TOOLS = [{"type": "function", "function": {"name": "paint", "parameters": {"type": "object"}}}]
TURNS = [
    {"role": "system", "content": "red or blue"},
    {"role": "user", "content": "It is"},
    {"role": "assistant", "content": "yes or no"},
    {"role": "user", "content": "yes"},
]
CALL = {
    "role": "assistant",
    "tool_calls": [{"type": "function", "function": {"name": "paint", "arguments": {}}}],
}
UNANSWERED, ANSWERED = {"messages": TURNS, "tools": TOOLS}, {"messages": [*TURNS, CALL], "tools": TOOLS}
RENDERED = TOKENIZER.apply_chat_template(TURNS, tools=TOOLS, add_generation_prompt=True, tokenize=False)


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama"), TOKENIZER


def file_with(folder, row):
    """`row` is on line 3, after a blank one."""
    other = json.dumps({"messages": [TURNS[1], {"role": "assistant", "content": "red"}]})
    (folder / "rows.jsonl").write_text(f"{other}\n\n{json.dumps(row)}\n")
    return folder / "rows.jsonl"


@pytest.mark.parametrize("row", [UNANSWERED, ANSWERED], ids=["log", "task"])
def test_a_row_is_continued_as_its_template_renders_it(model, tmp_path, row):
    expected = TOKENIZER.decode(greedy(model[0], TOKENIZER.encode(RENDERED), 3))
    for given, options in ((file_with(tmp_path, row), {"row": 3}), (row, {})):
        written = rasteer.generate(model, given, max_new_tokens=3, **options)
        assert (written.prompt, written.text) == (RENDERED, expected)


def test_a_row_is_explained_with_its_own_answer_or_a_given_one(model, tmp_path):
    own = rasteer.explain(model, str(file_with(tmp_path, ANSWERED)), row=3, top=1)
    assert (own.prompt, json.loads(own.answer)["name"]) == (RENDERED, "paint")
    given = rasteer.explain(model, file_with(tmp_path, UNANSWERED), "blue", row=3, top=1)
    assert (given.prompt, given.answer) == (RENDERED, "blue")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"row": 9}, r"no row at 9.*nearest is .*rows.jsonl, line 3"),
        ({}, "with --row"),
        ({"row": 3, "system": "x"}, "its own system prompt"),
    ],
)
def test_a_row_that_cannot_be_taken_is_refused(model, tmp_path, options, message):
    with pytest.raises(rasteer.InputError, match=message):
        rasteer.generate(model, file_with(tmp_path, ANSWERED), **options)


def test_explaining_needs_an_answer(model):
    with pytest.raises(rasteer.InputError, match="--answer"):
        rasteer.explain(model, {"messages": TURNS[:2]})
    with pytest.raises(rasteer.InputError, match="--answer"):
        rasteer.explain(model, "It is")


def test_a_file_s_name_without_a_row_is_text_and_gets_a_warning(model, tmp_path, caplog):
    name = str(file_with(tmp_path, ANSWERED))
    assert rasteer.generate(model, name, max_new_tokens=1).prompt == name
    assert "pass --row" in caplog.text
