"""Other tools' layouts, `--chat` and `--column`, and tables that could be misread."""

import json

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from plain import load_prompts

from rasteer.errors import InputError
from rasteer.tasks import Prompt, load_keep, load_task
from rasteer.tasks.limits import MAX_DISTRACTORS


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


SYSTEM, USER, REPLY = turn("system", "Be brief."), turn("user", "Add.\n3 and 4"), turn("assistant", "7")
CHAT = {"messages": [SYSTEM, USER, REPLY]}
FUNCTION = {"name": "add", "parameters": {"type": "object"}}
CALLED = turn("assistant", "", tool_calls=[call("add", a=3)])
WITH_TOOLS = {
    "messages": [USER, CALLED, turn("tool", "3"), CALLED],
    "tools": [{"type": "function", "function": FUNCTION}],
}
OLD_CALL = turn("assistant", None, function_call={"name": "add", "arguments": '{"a": 3}'})
SHARED_CALL = {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 3}}'}
HUMAN = {"from": "human", "value": USER["content"]}
PAIR = {"messages": [USER], "answer": "7", "distractors": ["8"]}
LAYOUTS = {
    "sharegpt": (
        {"conversations": [{"From": "System", "Value": "Be brief."}, HUMAN, {"from": "gpt", "value": "7"}]},
        CHAT,
    ),
    "sharegpt calls": (
        {
            "conversations": [HUMAN, SHARED_CALL, {"from": "observation", "value": "3"}, SHARED_CALL],
            "tools": json.dumps([FUNCTION]),
        },
        WITH_TOOLS,
    ),
    "sharegpt pair": (
        {
            "conversations": [HUMAN],
            "chosen": {"from": "gpt", "value": "7"},
            "rejected": {"from": "gpt", "value": "8"},
        },
        PAIR,
    ),
    "alpaca": ({"instruction": "Add.", "input": "3 and 4", "output": "7", "system": "Be brief."}, CHAT),
    "alpaca history": (
        {"instruction": "Again", "input": "", "output": "7", "history": [[USER["content"], "7"]]},
        {"messages": [USER, REPLY, turn("user", "Again"), REPLY]},
    ),
    "dolly": ({"instruction": "Add.", "context": "3 and 4", "response": "7"}, {"messages": [USER, REPLY]}),
    "thumbs": (CHAT | {"label": True}, CHAT),
    "thumbs apart": ({"prompt": [SYSTEM, USER], "completion": [REPLY], "label": True}, CHAT),
    "thumbs on text": ({"prompt": "a", "completion": " b", "label": 1}, {"prompt": "a", "answer": " b"}),
    "functions": (
        {"messages": [USER, OLD_CALL, turn("function", "3"), OLD_CALL], "functions": [FUNCTION]},
        WITH_TOOLS,
    ),
    "preference": (
        {
            "input": {"messages": [USER]},
            "preferred_output": [REPLY],
            "non_preferred_output": [turn("assistant", "8")],
        },
        PAIR,
    ),
    "weights": ({"messages": [SYSTEM, USER, REPLY | {"weight": 1}, USER, REPLY | {"weight": 0}]}, CHAT),
    "parts": ({"messages": [turn(t["role"], [{"value": t["content"]}]) for t in CHAT["messages"]]}, CHAT),
    "refusal": ({"messages": [SYSTEM, USER, turn("assistant", None, refusal="7")]}, CHAT),
}


def write(path, text):
    path.write_text(text, encoding="utf-8")
    return path


@pytest.mark.parametrize(("record", "own"), LAYOUTS.values(), ids=LAYOUTS)
def test_a_layout_reads_as_rasteers_own_in_every_format(tmp_path, record, own):
    shouted = {key.upper(): value for key, value in record.items()}
    lines = write(tmp_path / "a.jsonl", f"\ufeff\r\n{json.dumps(shouted)}\r\n\r\n")
    frame = pd.DataFrame([shouted])
    frame.to_csv(tmp_path / "a.csv", sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    frame.to_excel(tmp_path / "a.xlsx")
    frame.to_parquet(tmp_path / "a.parquet")
    expected = load_task([own])
    for source in ([record], lines, *(tmp_path / f"a.{kind}" for kind in ("csv", "xlsx", "parquet"))):
        assert load_task(source).hash == expected.hash, source
    assert load_keep(lines)[0].answer == expected.rows[0].answer


def test_arguments_may_be_quoted_twice():
    logged = {"function": {"name": "add", "arguments": json.dumps(json.dumps({"a": 3}))}}
    assert load_task([{"messages": [USER, CALLED | {"tool_calls": [logged]}]}]).rows[0].answer == CALLED


@pytest.mark.parametrize(("name", "up", "down"), [("label", True, False), ("kto_tag", "TRUE", "0")])
def test_thumbs_down_rows_are_skipped_and_counted(name, up, down):
    ratings = {"7": up, "5": down, "9": up, "6": down}
    records = [{"messages": [USER, turn("assistant", text)], name: ratings[text]} for text in ratings]
    task = load_task(records)
    assert [row.answer for row in task.rows] == ["7", "9"]
    assert task.warnings[0] == "Skipped 2 rows with a thumbs down, first at row 2."
    assert [prompt for prompt, _ in load_prompts(records)] == [Prompt(messages=(USER,))] * 4
    with pytest.raises(InputError, match="none is left"):
        load_task(records[1:2])


def test_a_label_with_no_reply_beside_it_is_the_answer():
    rows = load_task([{"messages": [USER], "label": False}, {"prompt": "a", "label": True}]).rows
    assert [row.answer for row in rows] == ["false", "true"]


def test_each_reply_with_a_weight_is_a_row():
    replies = [turn("assistant", "a", weight=1), turn("assistant", "b", weight=0), turn("assistant", "c")]
    chat = [one for reply in replies for one in (USER, reply)]
    task = load_task([{"messages": chat}, {"messages": chat[2:4]}])
    assert [(len(row.prompt.messages), row.answer) for row in task.rows] == [(1, "a"), (5, "c")]
    assert "Skipped 1 row with a weight of 0" in task.warnings[0]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (CHAT | {"label": "good"}, "thumbs up or down in some rows only"),
        ({"messages": [USER, REPLY | {"weight": 0.5}]}, "weight of turn 2 must be 0 or 1"),
        ({"messages": [USER, turn("assistant", [{"type": "text", "words": "7"}])]}, "a text part must"),
        ({"instruction": "Add.", "output": ""}, "answer is empty"),
        ({"instruction": "Add.", "output": "7", "history": ["a"]}, "history must be"),
        ({"question": "a", "answer": "b"}, "--column prompt=NAME"),
        (
            {
                "messages": [USER, CALLED | {"tool_calls": [call("a"), call("b")]}],
                "parallel_tool_calls": False,
            },
            "several tool calls",
        ),
        ({"prompt": "a", "answer": "b", "distractors": list(range(MAX_DISTRACTORS + 1))}, "limit of 1,000"),
    ],
)
def test_bad_rows(record, message):
    with pytest.raises(InputError, match=f"row 2: .*{message}"):
        load_task([CHAT | {"label": True}, record])


def test_chat_makes_a_pair_a_user_turn_and_a_reply():
    pairs = [{"prompt": f"Say {n}", "completion": str(n)} for n in range(9)]
    chats = [{"messages": [turn("user", f"Say {n}"), turn("assistant", str(n))]} for n in range(9)]
    assert load_task(pairs, chat=True).hash == load_task(chats, chat=True).hash == load_task(chats).hash
    assert load_task(pairs, chat=True).rows[0].prompt.messages == (turn("user", "Say 0"),)


@pytest.mark.parametrize("kind", ["csv", "excel", "parquet", "json"])
@pytest.mark.parametrize("column", [["prompt=question", "Answer = __Expected"], {"prompt": "Question"}])
def test_columns_of_other_names(tmp_path, kind, column):
    column = column if isinstance(column, list) else column | {"answer": "__expected"}
    path = tmp_path / f"a.{kind.replace('excel', 'xlsx')}"
    frame = pd.DataFrame([{"Question": "3 + 4?", "__expected": "7", "label": 0, "prompt": "v2"}])
    getattr(frame, f"to_{kind}")(path, **({"orient": "records"} if kind == "json" else {}))
    [row] = load_task(path, column=column).rows
    assert (row.prompt.text, row.answer) == ("3 + 4?", "7")
    assert load_prompts(path, column)[0][0] == row.prompt


def test_columns_may_be_nested_and_distractors_in_several():
    record = {"vars": {"q": "a"}, "answer": "b", "x": "c", "y": "d", "label": "easy"}
    [row] = load_task(
        [record], column=["prompt=vars.q", "distractors=x", "distractors=y", "group=label"]
    ).rows
    assert (row.prompt.text, row.distractors, row.group) == ("a", ("c", "d"), "easy")


def test_a_rating_outlives_a_renamed_answer():
    records = [{"prompt": "a", "reply": text, "label": text == "b"} for text in "bc"]
    assert [row.answer for row in load_task(records, column="answer=reply").rows] == ["b"]


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["question"], "FIELD=NAME"),
        (["question=prompt"], "not a field"),
        (["answer=x", "answer=y"], "two columns"),
        (["answer=rely"], "row 1: --column answer=rely names no column"),
        (["group=kind"], "group=kind names no column"),
    ],
)
def test_bad_columns(column, message):
    with pytest.raises(InputError, match=message):
        load_task([{"prompt": "a", "answer": "b"}], column=column)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "prompt,answer,distractors,,\nThe keys, are, is, was, be\n", "line 2: column 4 holds"),
        ("a.csv", "prompt,answer,\nThe key, is,\nWell, the keys, are\n", "line 3: column 3 holds"),
        ("a.csv", 'prompt,answer,distractors\na,x,"["" isn\'t"" "" are""]"\n', "line 2: distractors is not"),
        ("a.csv", "prompt,answer,distractors\na,x,\"['a'\n 'b']\"\n", "line 2: distractors is not"),
        ("a.md", "prompt | answer\n--- | ---\nThe keys | are\n", "line 2: .*Markdown"),
        ("a.md", "|prompt|answer|\n|:-|-:|\n|a|b|\n", "line 2: .*Markdown"),
        ("a.csv", "question,__expected\na,b\n", "--column prompt=NAME"),
    ],
    ids=range(7),
)
def test_tables_that_could_be_misread_are_refused(tmp_path, name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load_task(write(tmp_path / name, text))


def test_a_python_list_may_hold_quotes_and_spaces():
    assert load_task([{"prompt": "a", "answer": "b", "distractors": repr(["' '", " "])}]).rows[
        0
    ].distractors == ("' '", " ")


def test_a_formula_without_a_value_is_refused(tmp_path):
    book = openpyxl.Workbook()
    for row in (["prompt", "answer"], ["a", "b"], ['=A2&"x"', "=B2"]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match=r"row 3: .*formula with no saved value, in cell B3"):
        load_task(tmp_path / "a.xlsx")


MIXED = [
    {"messages": [USER, CALLED | {"tool_calls": [one]}]}
    for one in (call("dim", level=3), call("off", room="hall"), call("fade", seconds=0.5))
]


@pytest.mark.parametrize("options", [{}, {"dtype_backend": "pyarrow"}])
def test_pandas_does_not_give_a_call_the_arguments_of_others(tmp_path, options):
    pq.write_table(pa.Table.from_pylist(MIXED), tmp_path / "a.parquet")
    frame = pd.read_parquet(tmp_path / "a.parquet", **options)
    task = load_task(frame)
    assert options or load_task(frame.to_dict("records")).hash == task.hash
    assert task.groups == ['dim({"level": 3})', 'off({"room": "hall"})', 'fade({"seconds": 0.5})']


def test_what_datasets_saves_reads_as_the_dataset(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    part = datasets.Dataset.from_dict({"prompt": list("abcd"), "label": [0, 1, 0, 1]})
    part = part.cast_column("label", datasets.ClassLabel(names=["bad", "good"]))
    part.to_parquet(tmp_path / "a.parquet")
    part.save_to_disk(tmp_path / "one", num_shards=2)
    monkeypatch.chdir(tmp_path)
    for path in (tmp_path / "a.parquet", tmp_path / "one", "one"):
        assert [row.answer for row in load_task(path).rows] == ["bad", "good"] * 2
    assert len(load_task(min((tmp_path / "one").glob("*.arrow"))).rows) == 2
    named = datasets.DatasetDict(train=part, validation=part.select([0]))
    named.save_to_disk(tmp_path / "two")
    assert load_task(tmp_path / "two").hash == load_task(named).hash
    datasets.Dataset.from_list(MIXED, on_mixed_types="use_json").save_to_disk(tmp_path / "calls")
    assert load_task(tmp_path / "calls").hash == load_task(MIXED).hash
    shard = min((tmp_path / "one").glob("*.arrow"))
    shard.write_bytes(shard.read_bytes()[:-40])
    with pytest.raises(InputError, match="cut off"):
        load_task(tmp_path / "one")
