"""One run of an agent, as each API and tracer logs it, must give the same row."""

import gzip
import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plain import load_prompts

from rasteer.errors import InputError
from rasteer.tasks import Prompt, load_task, row_to_record, stream_prompts
from rasteer.tasks.turns import UNFINISHED

dumps = json.dumps
RULES, ASK = "You run the lamps.", "Dim the hall."
FIRST, SECOND = {"level": 9}, {"level": 3}
SCHEMA = {"type": "object", "properties": {"level": {"type": "integer"}}, "required": ["level"]}
NAMED = {"name": "dim", "description": "Dim a lamp."}
FUNCTION = NAMED | {"parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(arguments, content=None):
    call = {"id": "c1", "type": "function", "function": {"arguments": dumps(arguments), "name": "dim"}}
    return turn("assistant", content, tool_calls=[call])


def completion(message, ending="stop"):
    return {
        "object": "chat.completion",
        "choices": [{"index": 0, "finish_reason": ending, "message": message}],
    }


USER, RESULT = turn("user", ASK), turn("tool", "busy", tool_call_id="c1")
CHAT = [turn("system", RULES), USER, calling(FIRST), RESULT]
REQUEST, RESPONSE = {"model": "m", "messages": CHAT, "tools": [TOOL]}, completion(calling(SECOND))


def item(arguments):
    return {
        "type": "function_call",
        "id": "fc1",
        "call_id": "c1",
        "name": "dim",
        "arguments": dumps(arguments),
    }


def block(arguments):
    return {"type": "tool_use", "id": "c1", "name": "dim", "input": arguments}


def typed(kind, content, **more):
    return {"type": kind, "content": content, "additional_kwargs": {}, "name": None, "id": "run-1", **more}


def typed_call(arguments):
    return typed("ai", "", tool_calls=[{"name": "dim", "args": arguments, "id": "c1", "type": "tool_call"}])


def serialised(message):
    name = {"ai": "AI"}.get(message["type"], message["type"].title()) + "Message"
    return {
        "lc": 1,
        "type": "constructor",
        "id": ["langchain", "schema", "messages", name],
        "kwargs": message,
    }


def parts(role, *listed):
    return {"role": role, "parts": list(listed)}


def flattened(value, prefix):
    if not isinstance(value, dict | list):
        return {prefix: value}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, inner in pairs for name, leaf in flattened(inner, f"{prefix}.{key}").items()}


def otlp(value):
    if isinstance(value, dict):
        return {
            "kvlistValue": {"values": [{"key": key, "value": otlp(inner)} for key, inner in value.items()]}
        }
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(otlp, value))}}
    return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}


def exported(*attributes):
    spans = [{"spanId": "s", "attributes": otlp(one)["kvlistValue"]["values"]} for one in attributes]
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


ITEMS = {
    "instructions": RULES,
    "tools": [{"type": "function", "strict": True} | FUNCTION],
    "input": [
        turn("user", [{"type": "input_text", "text": ASK}], type="message"),
        {"type": "reasoning", "summary": []},
        item(FIRST),
        {"type": "function_call_output", "call_id": "c1", "output": "busy"},
    ],
}
BLOCKS = {
    "system": [{"type": "text", "text": RULES, "cache_control": {"type": "ephemeral"}}],
    "tools": [NAMED | {"input_schema": SCHEMA}],
    "messages": [
        USER,
        turn("assistant", [{"type": "thinking", "thinking": "Hm."}, block(FIRST)]),
        turn(
            "user",
            [{"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": "busy"}]}],
        ),
    ],
}
BLOCK_REPLY = turn("assistant", [block(SECOND)], type="message", stop_reason="tool_use", usage={})
SHOUTED = json.loads(dumps(FUNCTION).replace("object", "OBJECT").replace("integer", "INTEGER"))
CONTENTS = [
    parts("user", {"text": ASK}),
    parts("model", {"text": "Hm.", "thought": True}, {"functionCall": {"name": "dim", "args": FIRST}}),
    parts("user", {"functionResponse": {"name": "dim", "response": "busy"}}),
]
GEMINI = {"systemInstruction": {"parts": [{"text": RULES}]}, "tools": [{"functionDeclarations": [SHOUTED]}]}
CANDIDATE = parts("model", {"text": None, "function_call": {"name": "dim", "args": SECOND}})
TYPED = [
    typed("system", RULES),
    typed("human", ASK),
    typed_call(FIRST),
    typed("tool", "busy", tool_call_id="c1"),
]
GEN_AI = {
    "gen_ai.operation.name": "chat",
    "gen_ai.system_instructions": [{"type": "text", "content": RULES}],
    "gen_ai.tool.definitions": [{"type": "function"} | FUNCTION],
    "gen_ai.input.messages": [
        parts("user", {"type": "text", "content": ASK}),
        parts("assistant", {"type": "tool_call", "id": "c1", "name": "dim", "arguments": FIRST}),
        parts("tool", {"type": "tool_call_response", "id": "c1", "response": "busy"}),
    ],
    "gen_ai.output.messages": [parts("assistant", {"type": "tool_call", "name": "dim", "arguments": SECOND})],
}
AS_TEXT = {name: value if isinstance(value, str) else dumps(value) for name, value in GEN_AI.items()}
INDEXED = (
    flattened(CHAT, "gen_ai.prompt")
    | {"gen_ai.prompt.1.content": dumps([{"type": "text", "text": ASK}])}
    | flattened([{"tool_calls": [{"name": "dim", "arguments": dumps(SECOND)}]}], "gen_ai.completion")
    | flattened([NAMED | {"parameters": dumps(SCHEMA)}], "llm.request.functions")
)
WRAPPED = [
    {"message": one | {"tool_calls": [{"tool_call": call} for call in one.get("tool_calls", [])]}}
    for one in [*CHAT, calling(SECOND)]
]
INFERENCE = (
    flattened(WRAPPED[:-1], "llm.input_messages")
    | flattened(WRAPPED[-1:], "llm.output_messages")
    | {"llm.tools.0.tool.json_schema": dumps(TOOL), "openinference.span.kind": "LLM"}
)
EVENTS = [{"name": f"gen_ai.{one['role']}.message", "body": one} for one in CHAT] + [
    {"name": "gen_ai.choice", "body": RESPONSE["choices"][0]}
]
GENERATION = {"type": "GENERATION", "traceId": "t", "input": REQUEST, "output": calling(SECOND)}
LOGS = {
    "stored": [{"request": REQUEST, "response": RESPONSE}],
    "merged": [REQUEST | RESPONSE | {"function_call": "auto"}],
    "beside": [REQUEST | {"response": RESPONSE}],
    "batch": [
        {"custom_id": "1", "response": {"status_code": 200, "body": RESPONSE}, "error": None},
        {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": REQUEST},
    ],
    "responses": [ITEMS | {"output": [{"type": "reasoning", "summary": []}, item(SECOND)]}],
    "responses whole": [{"request": ITEMS, "response": {"object": "response", "output": [item(SECOND)]}}],
    "anthropic": [BLOCKS | {"messages": [*BLOCKS["messages"], BLOCK_REPLY]}],
    "anthropic batch": [
        {"custom_id": "1", "params": BLOCKS, "result": {"type": "succeeded", "message": BLOCK_REPLY}}
    ],
    "gemini": [GEMINI | {"contents": [*CONTENTS, CANDIDATE]}],
    "gemini batch": [
        {
            "request": {"contents": CONTENTS, "config": GEMINI},
            "response": {"candidates": [{"content": CANDIDATE}]},
        }
    ],
    "langchain": [{"messages": [*TYPED, typed_call(SECOND)], "tools": [TOOL]}],
    "langchain dicts": [
        {
            "messages": [{"type": one["type"], "data": one} for one in (*TYPED, typed_call(SECOND))],
            "tools": [TOOL],
        }
    ],
    "langsmith": [
        {
            "inputs": {"messages": [list(map(serialised, TYPED))]},
            "outputs": {"generations": [[{"text": "", "message": serialised(typed_call(SECOND))}]]},
            "extra": {"invocation_params": {"tools": [TOOL]}},
        }
    ],
    "langfuse": [{"type": "SPAN", "traceId": "t", "input": "busy"}, GENERATION],
    "langfuse text": [GENERATION | {"input": dumps(REQUEST), "output": dumps(calling(SECOND))}],
    "langfuse trace": [{"id": "t", "input": ASK, "observations": [{"type": "TOOL"}, GENERATION]}],
    "langfuse page": [{"data": [GENERATION | {"input": [*CHAT, turn("tool", TOOL)]}], "meta": {}}],
    "span": [{"context": {"span_id": "s"}, "attributes": AS_TEXT}],
    "otlp": [exported({"http.method": "GET"}, GEN_AI, {"gen_ai.operation.name": "execute_tool"})],
    "openllmetry": [exported(INDEXED)],
    "openinference": [{"attributes": INFERENCE}],
    "events": [{"attributes": {"gen_ai.tool.definitions": dumps([TOOL])}, "events": EVENTS}],
}


def fed(prompt):
    return [(one["role"], one["content"], called(one)) for one in prompt.messages], prompt.tools


def called(message):
    return [call["function"] for call in message.get("tool_calls", [])]


def dim(arguments):
    return [{"name": "dim", "arguments": arguments}]


FED = [("system", RULES, []), ("user", ASK, []), ("assistant", "", dim(FIRST)), ("tool", "busy", [])], (TOOL,)
TRAFFIC = [(FED[0][:2], (TOOL,)), FED]


@pytest.mark.parametrize("records", LOGS.values(), ids=LOGS)
def test_every_log_gives_the_same_row_as_people_save_it(tmp_path, records):
    lines = "\ufeff" + "".join(f"\r\n{dumps(record)}\r\n" for record in records)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    (tmp_path / "a.json").write_text(dumps(records, indent=2), "utf-16")
    pd.DataFrame(records).to_csv(tmp_path / "a.csv")
    is_table = not records[0].keys() & {"data", "resourceSpans", "observations"}
    for source in (records, tmp_path / "a.jsonl.gz", tmp_path / "a.json", *[tmp_path / "a.csv"] * is_table):
        [row] = load_task(source).rows
        assert (fed(row.prompt), called(row.answer), row.answer["content"]) == (FED, dim(SECOND), "")
        assert [fed(prompt) for prompt, _ in stream_prompts(source)] == TRAFFIC
        assert [fed(prompt) for prompt, _ in load_prompts(source)] == [FED]
    assert load_task([json.loads(dumps(row_to_record(row)))]).rows[0].prompt == row.prompt


def places(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(inner, dict | list):
            yield from places(inner)


ODD = [None, "", "x", "[{", 0, True, [], [1], ["user", {}], [[]], [{}], {}, {"a": []}, [None], USER, CHAT]


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(st.sampled_from(list(LOGS)), st.integers(0, 999), st.sampled_from(ODD))
def test_a_damaged_log_gives_rows_or_a_message(name, position, odd):
    records = json.loads(dumps(LOGS[name]))
    spots = list(places(records))
    owner, key = spots[position % len(spots)]
    owner[key] = odd
    for read in (lambda: load_task(records).rows, lambda: list(stream_prompts(records))):
        try:
            assert read()
        except InputError as error:
            assert "row" in str(error)


def only(*records, **options):
    task = load_task(list(records), **options)
    return task.rows[0], " ".join(task.warnings)


def said(text):
    return turn("assistant", text)


def test_text_parts_are_joined_by_a_line_break():
    texts = [{"type": "text", "text": text} for text in ("12", "3")]
    row, _ = only({"system": texts, "messages": [turn("user", texts), said("no")]})
    assert [one["content"] for one in row.prompt.messages] == ["12\n3", "12\n3"]


def test_parallel_items_of_the_responses_api_are_one_reply():
    text = turn("assistant", [{"type": "output_text", "text": "Wait."}], type="message")
    row, _ = only({"input": ASK, "model": "m", "output": [text, item(FIRST), item(SECOND)]})
    assert (row.prompt.messages, row.answer["content"]) == ((USER,), "Wait.")
    assert called(row.answer) == dim(FIRST) + dim(SECOND)


@pytest.mark.parametrize("answer", ["x.choices.0.message", "x.choices[-1].message", "x"])
def test_a_column_reaches_into_lists_and_brings_the_tools_beside_it(answer):
    row, _ = only({"sent": REQUEST, "x": RESPONSE}, column=["messages=sent.messages", f"answer={answer}"])
    assert (fed(row.prompt), called(row.answer)) == (FED, dim(SECOND))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"sent": REQUEST}, "--column messages=sent.messages"),
        ({"prompt": "a", "response": "b"}, "--column answer=response"),
        (RESPONSE, "response without its request"),
        ({"messages": [USER, said("") | {"tool_calls": [{"name": "f", "with": 1}]}]}, "no field named arg"),
        (GEMINI | {"contents": [parts("user", {"inlineData": {"data": "x"}}), CANDIDATE]}, "only text parts"),
        (
            {"messages": [USER, said("a") | {"weight": 1}] * 201},
            "201 replies to learn, over the limit of 200",
        ),
        ({"messages": [USER], "label": "thumbs_up"}, "a rating, but of no reply"),
        ({"prompt": "a", "validate": "os:system"}, "no built-in rule"),
    ],
)
def test_what_cannot_be_read_is_refused_by_row(record, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        load_task([record])


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (REQUEST | {"response": completion(said("It is"), "length")}, UNFINISHED),
        (REQUEST | {"response": {"error": {"code": 429}}}, "whose request failed"),
        (REQUEST | {"response": completion(said(None))}, "whose logged reply is empty"),
        (
            {"messages": [*CHAT, said("a") | {"annotation": {"rating": -1.0}}], "tools": [TOOL]},
            "with a thumbs down",
        ),
        (
            REQUEST | {"response": completion(calling("level=3"))},
            "with an image, a broken call, or no prompt that can be fed",
        ),
        ({"custom_id": "1", "body": REQUEST}, "with no answer and no logged reply"),
        (REQUEST | {"response": RESPONSE, "feedback": "thumbs_down"}, "with a thumbs down"),
        (GENERATION | {"scores": [{"name": "user-feedback", "value": 0}]}, "with a thumbs down"),
        ({"messages": [*CHAT, said("a")], "tools": [TOOL], "rating": -1}, "with a thumbs down"),
    ],
)
def test_a_reply_that_is_no_good_is_skipped_but_its_prompt_is_traffic(record, reason):
    task = load_task([{"prompt": "a", "answer": " b"}, record])
    assert (len(task.rows), task.warnings[0]) == (1, f"Skipped 1 row {reason}, first at row 2.")
    assert [fed(prompt) for prompt, _ in stream_prompts([record])] == TRAFFIC


@pytest.mark.parametrize(
    "record",
    [
        {"request": {"messages": [USER]}, "response": completion(said("5")), "answer": "4"},
        {"messages": [USER, said("4")], "answer": "4"},
        {"messages": [USER, said("5")], "answer": "4", "thumbs_up": False},
        {"messages": [USER, calling(FIRST)], "answer": "4"},
        {"input": [USER], "output": "5", "expectedOutput": "4"},
    ],
)
def test_an_answer_replaces_a_logged_reply(record):
    row, _ = only(record)
    assert (row.prompt.messages, row.answer) == ((USER,), "4")


@pytest.mark.parametrize(
    ("record", "answer", "warning"),
    [
        ({"messages": [USER, said("5")], "answer": "4"}, "4", "row 1 reads '54'"),
        ({"messages": [USER, said("Yes."), turn("user", "Bye.")]}, "Yes.", "the rest is dropped"),
        ({"messages": [*CHAT, said("Done.")]}, "Done.", "are never learnt"),
        ({"messages": [USER, said("a")], "reward": 0.0}, "a", "'reward' may rate the reply"),
        ({"prompt": "a", "answer": " b", "instructions": "Be brief."}, " b", "instructions is ignored"),
        ({"prompt": "a", "expected": "equals: b"}, "equals: b", "looks like a promptfoo assertion"),
        ({"messages": [USER, said("a") | {"rating": 3}]}, "a", "no thumbs up or down"),
        ({"prompt": "a", "answer": [" b", " c"]}, " b", "Any of its items counts"),
    ],
)
def test_what_is_left_out_is_told(record, answer, warning):
    row, warnings = only(record)
    assert (row.answer, warning in warnings) == (answer, True)


@pytest.mark.parametrize("name", ["completion", "response", "output"])
def test_a_rating_is_never_taken_for_the_answer(name):
    pairs = [("false", False), ("false", True), ("true", True), ("true", False)]
    rows = load_task(
        [{"prompt": f"p{n}", name: text, "label": up} for n, (text, up) in enumerate(pairs)]
    ).rows
    assert [(row.prompt.text, row.answer) for row in rows] == [("p1", "false"), ("p2", "true")]


def test_labels_of_0_and_1_beside_a_renamed_answer():
    records = [{"prompt": f"p{n}", "r": text, "label": n % 2} for n, text in enumerate("xyxy")]
    assert len(load_task(records, column="answer=r").rows) == 4
    records[2]["r"] = "z"
    with pytest.raises(InputError, match=r"row 1: .*--column kto_tag=label"):
        load_task(records, column="answer=r")
    assert [row.answer for row in load_task(records, column=["answer=r", "kto_tag=label"]).rows] == ["y", "y"]


def webui(current, *messages):
    tree = {one["id"]: one for one in messages}
    return {
        "id": "c",
        "chat": {"params": {"system": RULES}, "history": {"currentId": current, "messages": tree}},
    }


def test_open_webui_chats_are_trees_with_ratings_and_html():
    content = '<details type="reasoning" done="true">\n<summary>Thought</summary>\n> Hm.\n</details>\nDone.'
    question = USER | {"id": "u", "parentId": None}
    up, down = (
        said(text) | {"id": text, "parentId": "u", "annotation": {"rating": mark}}
        for text, mark in (("up", 1), ("down", -1))
    )
    chat = webui("a", question, up, down, said(content) | {"id": "a", "parentId": "u"})
    task = load_task([chat])
    assert [(fed(row.prompt)[0], row.answer) for row in task.rows] == [
        (FED[0][:2], "Done."),
        (FED[0][:2], "up"),
    ]
    assert "Skipped 1 row with a thumbs down" in task.warnings[0]
    feedback = {"data": {"rating": 1}, "meta": {"message_id": "up"}, "snapshot": {"chat": chat}}
    assert only(feedback)[0].answer == "up"


def test_promptfoo_assertions_are_answers_rules_or_skipped():
    cells = ["equals: late", "icontains:bill", "llm-rubric: Is kind", "is-json", "login", "contains-all:a, b"]
    task = load_task(
        [{"q": f"q{n}", "__expected": cell} for n, cell in enumerate(cells)],
        column=["prompt=q", "answer=__expected"],
    )
    assert [(row.answer, row.rules) for row in task.rows] == [
        ("late", ()),
        ("", ("icontains:bill",)),
        ("", ("is-json",)),
        ("login", ()),
        ("", ("contains:a", "contains:b")),
    ]
    assert "'llm-rubric', for which there is no rule, first at row 3" in task.warnings[0]
    assert load_task(list(map(row_to_record, task.rows))).hash == task.hash
    listed = [{"type": "equals", "value": "a"}, {"type": "not-contains", "value": "b"}]
    row, _ = only({"vars": {"q": "x"}, "assert": listed}, column="prompt=vars.q")
    assert (row.answer, row.rules) == ("a", ("equals:a", "not-contains:b"))


def test_xlam_calls_are_calls_only_where_the_row_has_tools():
    bare = NAMED | {"parameters": {"level": {"type": "int"}}}
    row, _ = only({"query": ASK, "tools": dumps([bare]), "answers": dumps(dim(FIRST))})
    assert (row.prompt.tools, called(row.answer)) == ((TOOL,), dim(FIRST))
    assert only({"prompt": ASK, "answer": dumps(dim(FIRST))})[0].answer == dumps(dim(FIRST))
    text, _ = only({"messages": [USER, said(dumps(dim(FIRST)))], "tools": [TOOL]})
    assert only(row_to_record(text))[0].answer == text.answer == dumps(dim(FIRST))


def test_bfcl_lists_every_value_that_is_right():
    question = {
        "id": "s0",
        "question": [[USER]],
        "function": [FUNCTION | {"parameters": SCHEMA | {"type": "dict"}}],
    }
    truth = {"id": "s0", "ground_truth": [{"dim": {"level": [3, ""], "at": [{"room": ["hall", "Hall"]}]}}]}
    row, _ = only(question, truth)
    assert row.prompt == Prompt(messages=(USER,), tools=(TOOL,))
    assert [called(answer) for answer in (row.answer, *row.alternatives)] == [
        dim(level | {"at": {"room": room}}) for level in (SECOND, {}) for room in ("hall", "Hall")
    ]
    assert only(row_to_record(row))[0] == row


def test_lists_of_answers(tmp_path):
    assert only({"input": [USER], "ideal": ["iron", "Fe"]})[0].alternatives == ("Fe",)
    cells = [["iron", "Fe"], dumps({"choices": ["iron", "Fe"]}), dumps(["iron", "Fe"])]
    pd.DataFrame({"prompt": list("abc"), "answer": cells}).to_csv(tmp_path / "a.csv")
    task = load_task(tmp_path / "a.csv")
    assert [(row.answer, row.alternatives) for row in task.rows] == [("iron", ("Fe",))] * 2 + [(cells[2], ())]
    assert "line 4, the answer looks like a list" in task.warnings[1]


def test_label_studio_tasks():
    def labelled(*labels):
        results = [{"result": [{"to_name": "text", "value": {"choices": [label]}}]} for label in labels]
        return {"data": {"text": ASK, "source": "web"}, "annotations": results}

    row, warnings = only(labelled("a", "b"), labelled(), labelled("a", "a"))
    assert (row.prompt.text, row.answer, row.where) == (ASK, "a", "row 3")
    assert "annotators disagree, first at row 1" in warnings


def test_traffic_is_lazy_and_ignores_replies_and_the_tasks_columns(caplog):
    def log():
        yield {"q": ASK, "answer": {"not": "text"}}
        yield {"messages": [USER, said(None) | {"tool_calls": [{"name": "f", "arguments": "{oops"}]}]}
        yield {"messages": [turn("user", [{"type": "image_url"}])]}
        yield ASK
        taken.append("all")

    taken = []
    prompts = stream_prompts(log(), chat=True, column=["prompt=q", "answer=gold"])
    assert (next(prompts), taken) == ((Prompt(messages=(USER,)), "row 1"), [])
    assert list(prompts) == [(Prompt(messages=(USER,)), f"row {n}") for n in (2, 4)]
    assert "Skipped 1 row with an image" in caplog.text


def test_a_logged_image_costs_only_its_own_row_where_no_answers_are_needed():
    image = {"request": {"messages": [turn("user", [{"type": "image_url"}])]}, "response": RESPONSE}
    row, warnings = only(image, *LOGS["stored"], answers=False)
    assert (fed(row.prompt), "Skipped 1 row with an image" in warnings) == (FED, True)


def run(number, opening=None):
    turns = [turn("user", opening), said("Hello!")] if opening else []
    return turns + [
        one for step in range(3) for one in (turn("user", f"{number}.{step}"), said(f"r{number}.{step}"))
    ]


@pytest.mark.parametrize("opening", [None, "Hi"])
@pytest.mark.parametrize("shape", ["weights", "lines"])
def test_no_held_out_reply_stands_in_a_train_prompt(shape, opening):
    runs = [run(number, opening) for number in range(20)]
    weighted = [{"messages": [*turns[:-1], turns[-1] | {"weight": 1}]} for turns in runs]
    lines = [{"messages": turns[:end]} for turns in runs for end in range(2, len(turns) + 1, 2)]
    task = load_task(weighted if shape == "weights" else lines)
    seen = {one["content"] for row in task.split("train") for one in row.prompt.messages}
    held_out = task.split("dev") + task.split("test")
    assert (len(held_out), [row for row in held_out if row.answer in seen]) == (24, [])
    assert len({row.conversation for row in held_out}) == 8


def test_a_session_stays_in_one_split_and_ids_hide_no_duplicate():
    rows = load_task([{"prompt": f"p{n}", "answer": " a", "sessionId": n // 5 + 1} for n in range(50)]).rows
    assert len({(at // 5, row.split) for at, row in enumerate(rows)}) == 10
    copies = [{"messages": [USER | {"uuid": n}, said("a")]} for n in range(25)]
    task = load_task(copies)
    assert ({row.split for row in task.rows}, task.warnings[0][:14]) == ({"train"}, "Duplicate rows")
