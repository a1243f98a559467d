"""What tracers, proxies and eval tools export: a row is read rightly, or it is skipped aloud."""

import json
import zipfile

import pandas as pd
import pytest

from rasteer.errors import InputError
from rasteer.tasks import load_rule, load_task, stream_prompts
from rasteer.tasks.chat import answer_text

dumps = json.dumps
USER = {"role": "user", "content": "Where is order 7?"}
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
FUNCTION = {"name": "find", "description": "Find it.", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"id": "c", "type": "function", "function": {"name": "find", "arguments": '{"n": 7}'}}
CALLED = 'find({"n": 7})'
GOOD = {"prompt": "a", "answer": " b"}


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


def completion(text, ending="stop", **more):
    return {"choices": [{"message": said(text), "finish_reason": ending, **more}]}


def gemini(*parts, ending="STOP"):
    return {"content": {"role": "model", "parts": list(parts)}, "finishReason": ending}


def item(text, **more):
    return said([{"type": "output_text", "text": text}], type="message", **more)


def generation(output="Late.", sent=(USER,), **more):
    """As Langfuse's own export has it, with its values as text."""
    values = {"input": sent, "output": output}
    texts = {
        name: dumps(one) if isinstance(one, dict | list | tuple) else one for name, one in values.items()
    }
    return {"type": "GENERATION", "traceId": "t", "toolDefinitions": {}, **texts, **more}


def traced(attributes):
    return {"metadata": dumps({"attributes": attributes})}


def proxied(response, **more):
    return {"call_type": "acompletion", "messages": [USER], "response": response, **more}


def span(attributes, **more):
    asked = {"gen_ai.prompt.0.role": "user", "gen_ai.prompt.0.content": USER["content"]}
    return {
        "spanId": "s",
        "attributes": asked | {"gen_ai.completion.0.content": "Late."} | attributes,
        **more,
    }


READ = [
    (completion("Late.", stop_reason=128009), "Late."),
    (said([{"type": "text", "text": "Late."}], type="message", stop_reason="end_turn"), "Late."),
    (gemini({"text": "La"}, {"text": "te."}), "Late."),
    ({"candidates": [gemini({"text": "Late.", "inline_data": None}, ending=1)]}, "Late."),
    (gemini({"text": None, "function_call": {"name": "find", "args": {"n": 7}}}), CALLED),
    ({"index": 0, "message": said("Late."), "event.name": "gen_ai.choice"}, "Late."),
    ([{"toolCallId": "c", "toolName": "find", "input": '{"n": 7}'}], CALLED),
    ([CALL], CALLED),
    ({"content": None, "tool_calls": [CALL]}, CALLED),
    ({"type": "AIMessageChunk", "content": "Late.", "response_metadata": {"finish_reason": "STOP"}}, "Late."),
    ({"message": said("Late."), "done": True, "done_reason": "stop"}, "Late."),
    ({"output": {"message": said([{"text": "Late."}])}, "stopReason": "end_turn"}, "Late."),
    (
        {
            "object": "response",
            "output": [item("Hm.", phase="commentary"), item("Late.", phase="final_answer")],
        },
        "Late.",
    ),
    (completion('{"role": "assistant", "text": 1}'), '{"role": "assistant", "text": 1}'),
]


@pytest.mark.parametrize(("output", "answer"), READ)
@pytest.mark.parametrize("record", [generation, proxied])
def test_a_reply_is_taken_out_of_its_envelope(record, output, answer):
    [row] = load_task([record(output)]).rows
    assert (row.prompt.messages, answer_text(row.answer)) == ((USER,), answer)


def test_json_that_the_model_wrote_is_a_reply():
    assert load_task([generation({"team": "login"})]).rows[0].answer == '{"team": "login"}'
    dump = generation({"result": 4})
    assert load_task([dump], column="answer=output").rows[0].answer == '{"result": 4}'


NO_REPLY = [
    *(completion("La", ending) for ending in ("length", "abort", "a_new_reason", None)),
    *(said("La", type="message", stop_reason=ending) for ending in ("refusal", "pause_turn", None)),
    *({"candidates": [gemini({"text": "La"}, ending=ending)]} for ending in ("SPII", "OTHER", 2)),
    *({"object": "response", "status": state, "output": [item("La")]} for state in ("cancelled", "queued")),
    {"object": "response", "output": [item("Let me look.", phase="commentary")]},
    {"message": said("La"), "done": True, "done_reason": "length"},
    {"output": {"message": said([{"text": "La"}])}, "stopReason": "max_tokens"},
    {"choices": [{"delta": {"content": "La"}, "finish_reason": None}]},
    {"promptFeedback": {"blockReason": "SAFETY"}},
    {"text": "Late.", "total_tokens": 9},
    [said("La"), said("te.")],
    said(dumps([CALL])),
    dumps(completion("Late."))[:-9],
    "ChatCompletion(id='c', choices=[])",
    "None",
    " ",
    *map(completion, ("redacted-by-litellm", "__REDACTED__", "[REDACTED]", "It is... [truncated]")),
    completion("It... (litellm_truncated skipped 9 chars) ...is."),
    completion('<details type="tool_calls" name="find"></details> Late.'),
]
ENDED_BADLY = [
    proxied({}, status="failure", error_str="rate limit"),
    proxied(None, status="failure"),
    generation(level="ERROR"),
    generation(None),
    generation(**traced({"gen_ai.response.finish_reasons": '["length"]'})),
    generation(modelParameters={"max_tokens": 5}, usageDetails={"output": 5}),
    span({"gen_ai.completion.0.finish_reason": "length"}),
    span({"gen_ai.response.finish_reasons": ["content_filter"]}),
    span({}, status={"code": "STATUS_CODE_ERROR"}),
    {"messages": [USER, said("La")], "finish_reason": "length"},
    span({"output.value": dumps(completion("Late.", "length"))}),
    generation(metadata={"finishReason": "length"}),
    {"request": {"messages": [USER]}, "response": "Bad gateway", "status_code": 502},
    {"messages": [USER], "response": None},
    {"messages": [USER], "error": "timeout"},
]


@pytest.mark.parametrize("record", [*map(generation, NO_REPLY), *map(proxied, NO_REPLY), *ENDED_BADLY])
def test_what_is_not_known_to_be_a_whole_reply_is_skipped_but_its_prompt_is_traffic(record):
    task = load_task([record, GOOD])
    assert ([row.answer for row in task.rows], task.warnings[0][:13]) == ([" b"], "Skipped 1 row")
    assert [prompt.messages for prompt, _ in stream_prompts([record])] == [(USER,)]


@pytest.mark.parametrize(
    "sent",
    [
        None,
        {"args": ["Where?"], "kwargs": {}},
        {"question": "Where?"},
        "system: Be brief.\nuser: Where?",
        dumps([USER])[:-4],
        {"messages": ["role='user' content='Where?'"]},
        {"input": "Where?", "conversation": "conv_1"},
        {"input": "Where?", "previous_response_id": "resp_1"},
        {"input": "Where?", "prompt": {"id": "pmpt_1"}},
        [{"role": "tool", "content": "late", "tool_call_id": "c"}],
        [USER | {"images": ["AA"]}],
        [USER | {"content": None}],
        [USER | {"content": dumps([{"type": "image_url", "image_url": {"url": "x"}}])}],
        {
            "contents": [
                {"role": "user", "parts": [{"text": None, "inline_data": {"data": "AA"}}, {"text": "?"}]}
            ]
        },
        *([USER | {"content": text}] for text in ("<redacted>", "See @@@langfuseMedia:type=image/png@@@")),
    ],
)
def test_what_is_not_known_to_be_the_prompt_is_skipped(sent, caplog):
    records = [generation(sent=sent), GOOD]
    assert [row.answer for row in load_task(records).rows] == [" b"]
    assert ([where for _, where in stream_prompts(records)], "Skipped 1 row" in caplog.text) == (
        ["row 2"],
        True,
    )


def test_a_stop_reason_speaks_of_the_logged_reply_and_not_of_its_correction():
    records = [
        {"prompt": "a", "response": " b", "fix": " c", "done_reason": end} for end in ("stop", "length")
    ]
    assert [len(load_task(records, column=f"answer={name}").rows) for name in ("response", "fix")] == [1, 2]


def test_a_hand_written_row_may_teach_masking():
    assert load_task([{"messages": [USER, said("[REDACTED]")]}]).rows[0].answer == "[REDACTED]"


def test_most_rows_skipped_is_a_refusal_that_says_why():
    failed, good = [proxied({}, status="failure")] * 8, [proxied(completion("Late."))]
    with pytest.raises(InputError, match=r"most rows were skipped.* 8 rows whose request failed"):
        load_task(failed + good * 7)
    assert len(load_task(failed + good * 8).rows) == 8
    not_meant = [good[0] | {"feedback": "down"}, good[0] | {"call_type": "aembedding"}] * 9
    assert len(load_task(not_meant + good).rows) == 1
    with pytest.raises(InputError, match=r"most rows were skipped.* row 2: there is no prompt"):
        list(stream_prompts(good + [{"q": "a"}] * 9))


@pytest.mark.parametrize(
    "record",
    [
        generation({"object": "response", "tools": [FUNCTION | {"type": "function"}], "output": [item("A")]}),
        generation(sent={"contents": [USER], "config": {"tools": [{"function_declarations": [FUNCTION]}]}}),
        generation(toolDefinitions={"find": dumps({"description": "Find it.", "parameters": dumps(SCHEMA)})}),
        generation(metadata={"tools": [dumps(TOOL)]}),
        generation(**traced({"gen_ai.tool.definitions": dumps([TOOL])})),
        generation(**traced({"llm.tools.0.tool.json_schema": dumps(TOOL)})),
        generation(**traced({"ai.prompt.tools": [dumps(FUNCTION).replace("parameters", "inputSchema")]})),
        generation(**traced({"model_request_parameters": {"output_tools": [FUNCTION | {"kind": "output"}]}})),
        proxied(completion("A"), model_parameters={"tools": [TOOL]}),
        proxied(completion("A"), proxy_server_request=dumps({"tools": [TOOL]})),
        proxied(
            completion("A"),
            toolConfig={
                "tools": [
                    {"toolSpec": {"name": "find", "description": "Find it.", "inputSchema": {"json": SCHEMA}}}
                ]
            },
        ),
    ],
)
def test_tools_are_found_wherever_they_are_logged(record):
    assert load_task([record]).rows[0].prompt.tools == next(stream_prompts([record]))[0].tools == (TOOL,)


def test_a_dump_of_arguments_gives_way_to_the_prompt_in_the_spans_attributes():
    record = generation(sent={"args": ["x"]}, **traced({"llm.prompts": dumps([USER["content"]])}))
    assert load_task([record]).rows[0].prompt.messages == (USER,)


def test_litellms_spend_log(tmp_path):
    request = {"messages": [USER], "tools": [TOOL]}
    record = proxied(completion("Late."), messages={}, proxy_server_request=request, status="success")
    pd.DataFrame([record]).to_csv(tmp_path / "a.csv")
    for source in ([record], tmp_path / "a.csv"):
        [row] = load_task(source).rows
        assert (row.prompt.messages, row.prompt.tools, row.answer) == ((USER,), (TOOL,), "Late.")


@pytest.mark.parametrize("inner", ["scopeSpans", "instrumentationLibrarySpans"])
def test_tempos_spans_of_vercels_sdk_and_googles_adk(inner):
    result = {"type": "tool-result", "toolCallId": "c", "output": {"type": "text", "value": "late"}}
    call = {"type": "tool-call", "toolCallId": "c", "toolName": "find", "input": {"n": 7}}
    chat = [USER, said([call]), {"role": "tool", "content": [result]}]
    vercel = {"ai.operationId": "ai.generateText.doGenerate", "ai.prompt.messages": dumps(chat)}
    adk = {"llm_request": dumps({"contents": [USER]}), "llm_response": dumps(gemini({"text": "Hm."}))}
    attributes = [
        vercel | {"ai.response.text": "Late."},
        vercel | {"ai.operationId": "ai.generateText", "ai.response.text": "Twice."},
        {f"gcp.vertex.agent.{name}": value for name, value in adk.items()},
    ]
    spans = [{"spanId": "s", "attributes": one} for one in attributes]
    rows = load_task([{"batches": [{inner: [{"spans": spans}]}]}]).rows
    assert [(row.prompt.messages[-1]["content"], row.answer) for row in rows] == [
        ("late", "Late."),
        (USER["content"], "Hm."),
    ]


def sample(target, **more):
    call = {"id": "c", "function": "find", "arguments": {"n": 7}, "type": "function"}
    result = {"role": "tool", "content": "attachment://0f", "tool_call_id": "c", "function": "find"}
    return {
        "epoch": 1,
        "input": USER["content"],
        "target": target,
        "messages": [USER | {"source": "input"}, said("", tool_calls=[call]), result, said("delivery")],
        "output": {"choices": [{"message": said("delivery"), "stop_reason": "stop"}]},
        "events": [{"event": "model", "tools": [FUNCTION], "call": "x" * 3_000_000}],
        "attachments": {"0f": "late"},
    } | more


def test_inspects_logs(tmp_path):
    samples = [sample(["login", "Login"]), sample(""), sample("", scores={"judge": {"value": "I"}})]
    (tmp_path / "a.json").write_text(dumps({"eval": {"run_id": "r"}, "samples": samples}, indent=1))
    with zipfile.ZipFile(tmp_path / "a.eval", "w") as archive:
        archive.writestr("header.json", "{}")
        for number, one in enumerate(samples):
            archive.writestr(f"samples/{number}_epoch_1.json", dumps(one))
    for name in ("a.json", "a.eval"):
        first, second = load_task(tmp_path / name).rows
        assert (first.answer, first.alternatives, second.answer) == ("login", ("Login",), "delivery")
        assert (first.prompt, first.prompt.tools) == (second.prompt, (TOOL,))
        _, call, result = first.prompt.messages
        assert (answer_text(call), result["content"]) == (CALLED, "late")


@pytest.mark.parametrize("name", ["target", "label", "expected", "ideal", "ground_truth"])
def test_an_evals_target_replaces_the_logged_reply(name):
    [row] = load_task([{"messages": [USER, said("delivery")], name: "login"}]).rows
    assert (row.prompt.messages, row.answer) == ((USER,), "login")


def test_xlams_parameters_are_required_unless_their_type_says_optional():
    parameters = {"n": {"type": "int", "default": 7}, "fast": {"type": "bool, optional", "default": False}}
    record = {"query": "Where?", "tools": dumps([FUNCTION | {"parameters": parameters}]), "answers": ["a"]}
    assert load_task([record]).rows[0].prompt.tools[0]["function"]["parameters"]["required"] == ["n"]


HELLO, WELCOME = ({"type": "contains", "value": word} for word in ("Hello", "Welcome"))


@pytest.mark.parametrize(
    ("test", "passing", "failing"),
    [
        ({"assert": [{"type": "equals", "value": {"a": 1, "b": True}}]}, '{"b":true,"a":1}', '{"a": 1}'),
        ({"assert": [HELLO, WELCOME | {"weight": 0}]}, "Hello", "Welcome"),
        ({"assert": [HELLO, WELCOME], "threshold": 0.6}, "Hello Welcome", "Hello"),
    ],
)
def test_promptfoos_options_are_honoured(test, passing, failing):
    rule = load_rule(load_task([{"prompt": "a", **test}], chat=True).rows[0].rules)
    assert (rule.passes("", passing), rule.passes("", failing)) == (True, False)


@pytest.mark.parametrize(
    ("test", "reason"),
    [
        ({"assert": [HELLO | {"transform": "output.trim()"}]}, "transform"),
        ({"assert": [HELLO], "options": {"transform": "output.trim()"}}, "transform"),
        ({"assert": [HELLO, WELCOME], "threshold": 0.5}, "threshold"),
        ({"assert": [HELLO | {"weight": 9}, WELCOME], "threshold": 0.8}, "threshold"),
        ({"__expected1": "contains:a", "__expected2": "contains:b", "__threshold": "0.5"}, "threshold"),
        ({"assert": [HELLO | {"weight": 0}]}, "weight of 0"),
    ],
)
def test_promptfoos_other_options_skip_their_row(test, reason):
    task = load_task([{"prompt": "a", **test}, GOOD])
    assert (len(task.rows), reason in task.warnings[0]) == (1, True)
