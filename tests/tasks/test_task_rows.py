"""Row fields, splits, groups and warnings."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rasteer.errors import InputError
from rasteer.tasks import Prompt, Row, load_task, row_to_record

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)
USER = {"role": "user", "content": "Hi"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"n": 1}}}


def reply(text):
    return {"role": "assistant", "content": text}


def one(**record):
    return load_task([record]).rows[0]


def numbered(count, **fields):
    return [{"prompt": f"p{n}", "answer": f" a{n % 2}", **fields} for n in range(count)]


def sizes(task):
    return [len(task.split(name)) for name in ("train", "dev", "test")]


@pytest.mark.parametrize("name", ["answer", "label", "completion", "target"])
def test_names_for_the_answer(name):
    assert one(prompt=" a ", **{name: " b\n"}).answer == " b\n"


def test_last_assistant_turn_is_the_answer():
    row = one(messages=[USER, reply("Hello")])
    assert (row.prompt.messages, row.answer) == ((USER,), "Hello")


def test_partial_turn_is_continued():
    row = one(messages=[USER, reply("Hel")], answer="lo")
    assert (row.prompt.messages, row.answer) == ((USER, reply("Hel")), "lo")


def test_tool_calls_as_openai_logs_them():
    logged = {"type": "function", "function": {"name": "f", "arguments": '{"n": 1}'}}
    row = one(messages=[USER, reply(None) | {"tool_calls": [logged]}], tools=[{"name": "f"}])
    assert row.answer == reply("") | {"tool_calls": [CALL]}
    assert row.prompt.tools == ({"name": "f"},)


@pytest.mark.parametrize(
    ("record", "prompt"),
    [
        ({"prompt": "Hi", "chosen": " a", "rejected": " b"}, Prompt("Hi")),
        ({"chosen": "Hi a", "rejected": "Hi b"}, Prompt("Hi")),
        ({"prompt": [USER], "chosen": [reply(" a")], "rejected": [reply(" b")]}, Prompt(messages=(USER,))),
        ({"chosen": [USER, reply(" a")], "rejected": [USER, reply(" b")]}, Prompt(messages=(USER,))),
    ],
)
def test_preference_pairs(record, prompt):
    row = one(**record)
    assert (row.prompt, row.answer, row.distractors) == (prompt, " a", (" b",))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "answer": "b", "label": "c"}, "disagree"),
        ({"prompt": "a", "answer": "b", "distractors": ["b"]}, "also a distractor"),
        ({"prompt": "a", "answer": "b", "distractors": [""]}, "distractor is empty"),
        ({"prompt": "a", "answer": "b", "split": "holdout"}, "train, dev or test"),
        ({"prompt": "a", "answer": {"b": "c"}}, "must be text"),
        ({"promt": "a", "answer": "b"}, "no prompt.*'promt'"),
        ({"prompt": "a", "anwser": "b"}, "no answer.*'anwser'"),
        ({"messages": [USER]}, "a last assistant turn"),
        ({"messages": ["Hi"], "answer": "b"}, "a turn must look like"),
        ({"messages": [USER | {"content": [{"type": "image"}]}], "answer": "b"}, "only text parts"),
    ],
)
def test_bad_rows(record, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        load_task([{"prompt": "a", "answer": "b"}, record])


def test_row_that_contains_itself():
    record = {"prompt": "a", "answer": "b"}
    record["more"] = [record]
    with pytest.raises(InputError, match="nested deeper"):
        load_task([record])


KEYS = st.sampled_from(
    "prompt messages answer chosen rejected distractors tools system group role content tool_calls".split()  # noqa: SIM905
)
VALUES = st.recursive(
    st.sampled_from(
        [None, True, 0, 1.5, "", "a", "a b", "user", "assistant", "[1]", "{", USER, reply("x"), CALL]
    ),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(seeded, max_examples=200)
@given(st.sampled_from([{}, {"prompt": "p", "answer": "q"}]), st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_record_is_refused_or_reads_back_unchanged(base, changes):
    try:
        task = load_task([base | changes])
    except InputError as error:
        assert "row" in str(error)
    else:
        assert load_task([json.loads(json.dumps(row_to_record(row))) for row in task.rows]).rows == task.rows


def test_records_keep_their_groups_and_splits():
    task = load_task([{"prompt": f"p{n}", "answer": str(n)} for n in range(50)])
    assert load_task([row_to_record(row) for row in task.rows], seed=5).hash == task.hash
    assert row_to_record(Row(Prompt("a"), "b", group="", split="")) == {"prompt": "a", "answer": "b"}


def test_splits_are_stratified_and_seeded():
    task = load_task(numbered(100))
    assert sorted(Counter((row.group, row.split) for row in task.rows).values()) == [10, 10, 10, 10, 30, 30]
    assert load_task(numbered(100)).hash == task.hash != load_task(numbered(100), seed=1).hash


@seeded
@given(st.lists(st.tuples(st.integers(0, 15), st.sampled_from("abc")), min_size=1), st.integers(0, 9))
def test_equal_prompts_stay_together_in_any_order(pairs, seed):
    records = [{"prompt": f"p{prompt}", "answer": answer} for prompt, answer in pairs]
    placed = {(row.prompt.text, row.split) for row in load_task(records, seed=seed).rows}
    assert len(placed) == len({prompt for prompt, _ in pairs})
    assert placed == {(row.prompt.text, row.split) for row in load_task(records[::-1], seed=seed).rows}


def test_missing_dev_comes_out_of_train():
    held_out = [{"prompt": "t", "answer": " a0", "split": "test"}]
    assert sizes(load_task(numbered(80, split="train") + held_out)) == [60, 20, 1]
    assert sizes(load_task(numbered(80) + held_out)) == [60, 20, 1]
    assert sizes(load_task(numbered(80, split="train"))) == [60, 20, 0]


@pytest.mark.parametrize(("answers", "groups"), [(20, 20), (21, 1)])
def test_few_answers_become_groups(answers, groups):
    assert len(load_task([{"prompt": "p", "answer": n} for n in range(answers)]).groups) == groups


def varied(**fields):
    return [
        {"prompt": " ".join(chr(97 + n % k) * k for k in (3, 5, 7)), "answer": " x", **fields}
        for n in range(40)
    ]


def test_good_rows_get_no_warning(caplog):
    assert load_task(varied(id=1, source="web")).warnings == ()
    assert load_task(numbered(3)).warnings and not caplog.records


@pytest.mark.parametrize(
    ("records", "warning"),
    [
        (varied() + varied()[:1], "Duplicate rows count more than once: row 1 and row 41."),
        (varied() + varied(answer=" y")[:1], "Contradictory"),
        (varied(split="dev") + varied(split="test", answer=" x y")[:1], "in two splits"),
        (varied()[:12], "Too few rows (12)"),
        (varied(answer="x"), "write the answer as ' x'"),
        (varied(system="Be brief."), "40 of 40 chat replies start with a space"),
        (
            [{"messages": [{"role": "Usre", "content": row["prompt"]}, reply("x")]} for row in varied()],
            "The role 'usre', at row 1",
        ),
        (varied(distractor=" y"), "'distractor' is ignored. Did you mean distractors?"),
        (varied(group="Code")[:20] + varied(group="code ")[20:], "differ only in letter case"),
        ([{"prompt": f"The capital of {'x' * n}a is", "answer": " y"} for n in range(40)], "one template"),
    ],
)
def test_warnings(records, warning):
    [found] = load_task(records).warnings
    assert warning in found


def test_a_handful_of_rows_is_all_train():
    assert sizes(load_task(numbered(19))) == sizes(load_task(numbered(19, split="train"))) == [19, 0, 0]
    assert sizes(load_task(numbered(20))) == [12, 4, 4]


def test_other_fields_are_columns_and_raise_no_doubt():
    records = [
        {"messages": [USER | {"content": row["prompt"]}, reply("x")], "before": "y"} for row in varied()
    ]
    task = load_task(records)
    assert (task.warnings, task.rows[0].columns) == ((), {"before": "y"})


def test_rows_without_answers():
    task = load_task([f"p{n}" for n in range(50)], answers=False, chat=True)
    assert (sizes(task), task.groups, {row.answer for row in task.rows}) == ([30, 10, 10], ["all"], {""})
    [row] = load_task([{"messages": [USER, reply("Hello")]}], answers=False).rows
    assert (row.prompt.messages, row.answer, row.columns) == ((USER,), "", {"answer": "Hello"})
