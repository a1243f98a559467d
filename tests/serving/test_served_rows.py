"""What a server is sent, and which of its replies are right."""

import json
import subprocess
import sys
import threading

import pytest
from serving.fake import Raw, chat, continues, question, says

from rasteer import InputError, evaluate
from rasteer.tasks import load_task

LAMP = {"name": "set_lamp", "parameters": {"type": "object"}}
CALL = {"tool_calls": [{"function": {"name": "set_lamp", "arguments": {"level": 1, "room": "hall"}}}]}
TWO_CALLS = {"tool_calls": [*CALL["tool_calls"], {"function": {"name": "set_fan", "arguments": {}}}]}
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
        ("Yes", says(None), ""),
        ("ca\u0300", says("c\u00e0"), "text prefix"),
        ("ca", says("ca\u0300"), ""),
        ('{"a": "\u00e9"}', says('{"a":"e\\u0301"}'), "json"),
        (TWO_CALLS, says(None, "tool_calls", [("set_fan", "{}"), SAME_CALL]), "text prefix json"),
        (TWO_CALLS, says(None, "tool_calls", [("set_fan", SAME_CALL[1]), ("set_lamp", "{}")]), ""),
        (TWO_CALLS, says(None, "tool_calls", [SAME_CALL] * 2), ""),
        (CALL, says('["set_lamp", {"level": 1, "room": "hall"}]'), ""),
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
    assert set(body) - set(strict) == {
        "repetition_penalty",
        "repeat_penalty",
        "chat_template_kwargs",
        "reasoning_effort",
    }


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
    # With no split marked, one row is too few to split, and is scored all the same.
    (tmp_path / "rows.jsonl").write_text(json.dumps(chat("Well?", "Yes") | {"split": None}))
    command = [sys.executable, "-X", "importtime", "-m", "rasteer", "evaluate", "--json"]
    done = subprocess.run([*command, server.url, tmp_path / "rows.jsonl"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"httpx", "torch", "transformers"} == {"httpx"}
    printed = json.loads(done.stdout)
    assert (printed["accuracy"], printed["failed"], printed["by_tokens"]["accuracy"]) == (1, 0, None)


def test_every_row_is_written_in_order_with_its_reply(server, tmp_path):
    replies = {
        "right": says("Yes"),
        "call": says(None, "tool_calls", [SAME_CALL]),
        "lost": Raw(400, "Too long"),
    }
    server.reply, file = lambda body: replies[question(body)], tmp_path / "replies.jsonl"
    rows = [chat(name, "Yes") for name in replies]
    result = evaluate(server.url, rows, output=file)
    written = [json.loads(line) for line in file.read_text().splitlines()]
    assert [(question(row), row["answer"], row["correct"]) for row in written] == [
        ("right", "Yes", True),
        ("call", "Yes", False),
        ("lost", "Yes", None),
    ]
    assert (written[0]["reply"], written[2]["error"]) == ("Yes", "HTTP 400: Too long")
    assert written[1]["reply"]["tool_calls"][0]["function"] == CALL["tool_calls"][0]["function"]
    assert 'Prompt call Answer Yes Reply set_lamp(room="hall", level=1.0)' in " ".join(repr(result).split())
    assert [row.answer for row in load_task(file).rows] == ["Yes"] * 3
    with pytest.raises(InputError, match="already exists"):
        evaluate(server.url, rows, output=file)


def test_a_log_without_answers_is_answered_and_not_judged(server, tmp_path):
    log, file = (
        [{"messages": [{"role": "user", "content": f"n{n}"}]} for n in range(30)],
        tmp_path / "out.jsonl",
    )
    with pytest.raises(InputError, match="pass -o FILE"):
        evaluate(server.url, log)
    with pytest.raises(InputError, match="row 2"):
        evaluate(server.url, [{"prompt": "a", "answer": "b"}, {"prompt": "c"}], output=file)
    result = evaluate(server.url, log, output=file)
    assert (result.rows, result.to_dict()["accuracy"], "Wrote 30 replies" in repr(result)) == (30, None, True)
    written = [json.loads(line) for line in file.read_text().splitlines()]
    assert {(row["reply"], row["correct"]) for row in written} == {("Yes", None)}


def test_a_rule_judges_whole_replies_to_rows_without_answers(server):
    replies = {
        "short": says("One."),
        "spaced": says(" <think></think>One."),
        "long": says("One. Two."),
        "thinks": says("<think>Hm </think>One."),
        "sorry": says("Sorry."),
        "endless": says("One", "length", usage={"completion_tokens": 20}),
        "limited": says("One", "length", usage={"completion_tokens": 2}),
    }
    server.reply = lambda body: replies[question(body)]
    rows = [{"prompt": name, "group": name} for name in replies]
    rules = ["max-sentences:1", "not-starts-with:Sorry", "not-starts-with:<think>"]
    result = evaluate(server.url, rows, validate=rules, chat=True, max_new_tokens=20, split="all")
    assert result.groups == {"short": 1, "spaced": 1, "long": 0, "thinks": 0, "sorry": 0, "endless": 0}
    assert (result.match, result.cut_off, result.group_failed) == ("rule", 1, {"limited": 1})
    assert {body["max_tokens"] for _, body in server.posts} == {20}
    assert "One. Two." in repr(result)


def test_a_rule_that_raises_on_a_served_reply_names_the_row(server):
    with pytest.raises(InputError, match=r"row 1: the rule .* raised ZeroDivisionError"):
        evaluate(server.url, ["Well?"], validate=lambda output: 1 / 0, chat=True)


def test_an_effort_that_the_server_refuses_is_dropped(server):
    refusal = Raw(400, '{"message": "reasoning_effort must be low, medium or high"}')
    server.reply = lambda body: refusal if "reasoning_effort" in body else says("Yes")
    result = evaluate(server.url, [chat(f"n{n}", "Yes") for n in range(3)], concurrency=1)
    assert (result.accuracy, result.rows, len(server.posts)) == (1, 3, 4)


def ollama(native):
    """Its OpenAI-style replies are all wrong here, as after a wrapped or a cut prompt."""
    return lambda body: native(body) if "options" in body else says("No", system_fingerprint="fp_ollama")


def test_ollama_is_asked_through_its_own_api(server):
    def native(body):
        if "prompt" in body:
            return Raw(body=json.dumps({"response": " 12", "done_reason": "stop"}))
        if question(body) == "long":
            return Raw(400, '{"error": "the input length exceeds the context length"}')
        return Raw(body=json.dumps({"message": CALL, "done_reason": "stop"}))

    server.reply = ollama(native)
    rows = [{"prompt": "x =", "answer": " 12", "split": "test"}, chat("Lights.", CALL), chat("long", "Yes")]
    result = evaluate(server.url, rows, concurrency=1)
    assert (result.accuracy, result.rows, result.failed) == (1, 2, 1)
    sent = dict(server.posts[1:])
    assert (set(sent), sent["/api/generate"]["raw"]) == ({"/api/generate", "/api/chat"}, True)
    assert (sent["/api/chat"]["think"], sent["/api/chat"]["truncate"]) == (False, False)


@pytest.mark.parametrize(
    "looping",
    [
        ollama(lambda body: Raw(body=json.dumps({"message": {"content": "Ye"}, "done": False}))),
        ollama(lambda body: Raw(500, '{"error": "prediction aborted, token repeat limit reached"}')),
        lambda body: Raw(404) if "options" in body else says("a a a", None, system_fingerprint="fp_ollama"),
    ],
)
@pytest.mark.parametrize("rule", [None, "max-words:9"])
def test_a_reply_that_ollama_stops_for_looping_is_wrong(server, pauses, looping, rule):
    server.reply = looping
    result = evaluate(server.url, [chat("Well?", "Yes")], validate=rule)
    assert (result.accuracy, result.rows, result.failed, pauses) == (0, 1, 0, [])


def test_a_default_may_be_written_or_left_out(server):
    lamp = LAMP | {"parameters": {"properties": {"level": {"default": 1}, "dim": {"default": False}}}}
    server.reply = lambda body: says(None, "tool_calls", [("set_lamp", question(body))])
    replies = ['{"room": "hall"}', '{"room": "hall", "dim": false}', '{"room": "hall", "dim": true}']
    result = evaluate(server.url, [chat(reply, CALL, tools=[lamp], group=reply) for reply in replies])
    assert list(result.groups.values()) == [1, 1, 0]


def test_a_reward_gets_the_calls_of_a_served_reply(server):
    server.reply, seen = lambda body: says(None, "tool_calls", [SAME_CALL]), []
    rows = [chat("Lights.", "Yes", tools=[LAMP])]
    assert evaluate(server.url, rows, validate=lambda completions, **_: [seen.extend(completions)]).accuracy
    call = {"type": "function"} | CALL["tool_calls"][0]
    assert seen == [[{"role": "assistant", "content": "", "tool_calls": [call]}]]


def test_ollama_behind_a_proxy_scores_chats_with_a_warning_and_no_raw_prompts(server, caplog):
    server.reply = ollama(lambda body: Raw(404))
    result = evaluate(server.url, [{"prompt": "x", "answer": "No", "split": "test"}, chat("Well?", "No")])
    assert (result.accuracy, result.failed, "drops the early turns" in caplog.text) == (1, 1, True)
