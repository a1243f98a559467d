"""What a server is sent, and which of its replies are right."""

import json
import subprocess
import sys
import threading

import pytest
from serving.fake import chat, continues, question, says

from rasteer import InputError, evaluate

LAMP = {"name": "set_lamp", "parameters": {"type": "object"}}
CALL = {"tool_calls": [{"function": {"name": "set_lamp", "arguments": {"level": 1, "room": "hall"}}}]}
SAME_CALL = ("set_lamp", '{"room":"hall", "level":1.0}')


@pytest.mark.parametrize(
    ("answer", "reply", "right_by"),
    [
        ("Yes", says("Yes"), "text prefix"),
        ("Yes\n", says(" Yes"), "text prefix"),
        ("Yes", says("<think>\n\n</think>\n\nYes"), "text prefix"),
        ("<think>Hm.</think>\nYes", says("Yes"), "text prefix"),
        ("Yes", says("Yes\n"), "prefix"),
        ("Yes", says("Yes, it is."), "prefix"),
        ("Yes", says("Yes", "length"), "prefix"),
        ("Yes", says("Yes", "tool_calls", [SAME_CALL]), "prefix"),
        ("Yes", says("Yesterday"), ""),
        ("Yes", says("No, since", "length"), ""),
        ("Yes", says("\n" * 15, "length"), ""),
        ("Yes", says(""), ""),
        ('{"a": 1, "b": 2}', says('{"b":2,\n"a":1}'), "json"),
        ('{"a": 1}', says('{"a": 1} Done.'), "prefix"),
        ('{"a": 1}', says('{"a": true}'), ""),
        (CALL, says(None, "tool_calls", [SAME_CALL]), "text prefix json"),
        (CALL, says("\n", "stop", [("set_lamp", {"room": "hall", "level": 1})]), "text prefix json"),
        (CALL, says(None, "tool_calls", [SAME_CALL] * 2), "prefix"),
        (CALL, says("Sure.", "tool_calls", [SAME_CALL]), ""),
        (CALL, says(None, "tool_calls", [("set_fan", SAME_CALL[1])]), ""),
        (CALL, says(None, "tool_calls", [("set_lamp", '{"room": "hall", "level": true}')]), ""),
        (CALL, says(None, "tool_calls", [("set_lamp", '{"room": "hall"')]), ""),
        (CALL, says("I cannot."), ""),
    ],
)
def test_a_chat_reply_is_judged_as_a_local_one_is(server, answer, reply, right_by):
    server.reply = lambda body: reply
    for match in ("text", "prefix", "json") if "{" in str(answer) else ("text", "prefix"):
        assert evaluate(server.url, [chat("Well?", answer)], match=match).accuracy == (match in right_by)


@pytest.mark.parametrize(
    ("answer", "text", "match", "is_right"),
    [
        (" 12", " 12 apples", "text", True),
        (" 12", " 12.5", "text", False),
        (" 12", "12", "text", False),
        ("))", ")))", "prefix", False),
        (" [1, 2]", " [1,2] and so on", "json", True),
    ],
)
def test_a_raw_prompt_is_continued(server, answer, text, match, is_right):
    server.reply = lambda body: continues(text)
    rows = [{"prompt": "x =", "answer": answer, "split": "test"}]
    assert evaluate(server.url, rows, match=match).accuracy == is_right
    assert [(path, body["prompt"]) for path, body in server.posts] == [("/v1/completions", "x =")]


def test_a_chat_is_sent_greedily_in_the_form_of_the_api(server):
    turns = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "Lights."},
        {"role": "assistant", **CALL},
        {"role": "tool", "content": "done"},
        {"role": "assistant", "content": "Yes"},
    ]
    rows = [{"messages": turns, "tools": [LAMP], "split": "test"}]
    assert evaluate(server.url, rows).served_model == "tiny"
    evaluate(server.url, rows, extra_fields=False)
    (path, body), (_, strict) = server.posts
    assert (path, body["model"], body["temperature"]) == ("/v1/chat/completions", "tiny", 0)
    assert body["tools"] == [{"type": "function", "function": LAMP}]
    assert [turn["role"] for turn in body["messages"]] == ["system", "user", "assistant", "tool"]
    (call,) = body["messages"][2]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"level": 1, "room": "hall"}
    assert body["messages"][3]["tool_call_id"] == call["id"]
    assert set(body) - set(strict) == {"repetition_penalty", "repeat_penalty", "chat_template_kwargs"}


@pytest.mark.parametrize("path", ["", "/", "/v1/", "/v1/chat/completions"])
def test_a_url_may_be_typed_in_the_usual_ways(server, path):
    assert evaluate(f"http://{server.host}{path}", [chat("Well?", "Yes")]).server == server.url


def test_a_model_is_never_guessed_among_several(server):
    rows, server.models = [chat("Well?", "Yes")], ["base", "repaired"]
    with pytest.raises(InputError, match="--served-model: base, repaired"):
        evaluate(server.url, rows)
    evaluate(server.url, rows, served_model="repaired")
    server.models = None
    evaluate(server.url, rows)
    assert [body.get("model") for _, body in server.posts] == ["repaired", None]


def test_requests_run_together_and_each_reply_meets_its_own_row(server):
    together = threading.Barrier(3, timeout=30)
    server.reply = lambda body: (together.wait(), says(question(body)))[1]
    rows = [chat(f"n{n}", f"n{n}" if n % 2 else "other", group=("even", "odd")[n % 2]) for n in range(12)]
    result = evaluate(server.url, rows, concurrency=3)
    assert (list(result.groups.items()), result.rows) == ([("even", 0), ("odd", 1)], 12)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"prompt": "a", "answer": " b", "distractors": [" c"]}, {}, "row 1 has distractors"),
        (chat("Well?", "It is") | {"answer": " so"}, {}, "row 1 has begun the assistant's turn"),
        (chat("Well?", "Yes"), {"match": "tokens"}, "--match tokens"),
        (chat("Well?", "Yes"), {"match": "json"}, "answers that hold JSON"),
        (chat("Well?", "Yes"), {"patch": "patch.json"}, "--patch cannot"),
        (chat("Well?", "Yes"), {"quantize": "4bit"}, "--quantize applies"),
    ],
)
def test_what_a_server_cannot_score_is_refused_before_any_request(server, row, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(server.url, [row | {"split": "test"}], **options)
    assert not server.headers


def test_a_server_s_option_is_refused_for_a_local_model():
    with pytest.raises(InputError, match="--served-model applies only to a server"):
        evaluate("folder", [chat("Well?", "Yes")], served_model="tiny")


@pytest.mark.parametrize(
    ("answer", "text", "note"), [("Yes", "Yes\n", "whitespace"), (CALL, "set_lamp(1)", "tool-call parser")]
)
def test_a_failure_that_is_not_the_model_s_gets_a_warning(server, caplog, answer, text, note):
    server.reply = lambda body: says(text)
    assert (evaluate(server.url, [chat("Well?", answer)]).accuracy, note in caplog.text) == (0, True)


def test_the_command_imports_neither_torch_nor_transformers(server, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(chat("Well?", "Yes")))
    command = [sys.executable, "-X", "importtime", "-m", "rasteer", "evaluate", "--json"]
    done = subprocess.run([*command, server.url, tmp_path / "rows.jsonl"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"httpx", "torch", "transformers"} == {"httpx"}
    printed = json.loads(done.stdout)
    assert (printed["accuracy"], printed["failed"], printed["by_tokens"]["accuracy"]) == (1, 0, None)
