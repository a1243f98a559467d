"""Which prompts a log gives as traffic."""

import json

import pytest

from rasteer.errors import InputError
from rasteer.tasks import Prompt, Row, load_task, row_to_record, stream_prompts


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def asked(source, **options):
    return [" ".join(turn["content"] for turn in p.messages) for p, _ in stream_prompts(source, **options)]


def test_each_reply_of_a_chat_and_its_unanswered_end_are_prompts():
    greeting = {"role": "assistant", "content": "Hi"}
    log = [{"system": "S", "messages": [greeting, *chat(*"aAbBc")]}, {"messages": chat(*"dDeE")}]
    assert asked(log) == ["S Hi a", "S Hi a A b", "S Hi a A b B c", "d", "d D e"]
    assert [where for _, where in stream_prompts(log[1:])] == ["row 1, turn 2", "row 1"]


def test_history_that_requests_repeat_counts_once_but_a_repeated_question_each_time():
    requests = [{"messages": chat(*texts)} for texts in ("a", "aAb", "aAbBc", "xXy", "xXz", "xXz")]
    assert asked(requests) == ["a", "a A b", "a A b B c", "x", "x X y", "x X z", "x X z"]
    assert asked([{"messages": chat(*texts)} for texts in ("aAbB", "aAcC")]) == ["a", "a A b", "a", "a A c"]


def test_a_very_long_chat_is_sampled_from_end_to_end(caplog):
    sizes = [len(prompt.messages) for prompt, _ in stream_prompts([{"messages": chat(*"ab" * 5000)}])]
    assert (len(sizes), sizes[0], sizes[-1], "sampled" in caplog.text) == (200, 49, 9999, True)


def test_turns_before_an_image_are_traffic(caplog):
    assert asked([{"messages": chat("a", "A", [{"type": "image_url"}], "B", "c")}]) == ["a"]
    assert "read only up to" in caplog.text


@pytest.mark.parametrize("banner", ["", "server started\n", "INFO loading\n" * 500, '{"level": "info"}\n'])
@pytest.mark.parametrize("line", ["{}", "2026-03-02 09:00:01,2 INFO {}", "[09:00:01] got {} in 3 ms"])
@pytest.mark.parametrize("written", [json.dumps, repr])
def test_json_among_other_text_is_read_as_json(tmp_path, banner, line, written):
    lines = [line.format(written({"messages": chat(text)})) for text in "ab"]
    (tmp_path / "server.log").write_text(banner + "\n".join(lines))
    assert asked(tmp_path / "server.log") == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("started\n" + json.dumps({"messages": chat("a")}, indent=1), "line 3: this is part of a request"),
        ("started\n" + json.dumps({"messages": chat("a")})[:-9], "line 2: this is part of a request"),
        ('09:00 body="{\\"prompt\\": \\"a\\"}"', "line 1: this is part of a request"),
        ("Where is it?\n" * 9 + '{"prompt": "a"}', "most rows were skipped"),
        ('started\n09:00 {"q": "a"}\n09:01 {"q": "b"}', "--column prompt=NAME"),
    ],
)
def test_json_that_cannot_be_read_is_never_a_users_text(tmp_path, text, message):
    (tmp_path / "server.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        asked(tmp_path / "server.txt")


def test_a_users_text_may_quote_json(tmp_path):
    lines = ['Sum up {"a": 1}', 'Is {"query": 2} valid?']
    (tmp_path / "a.txt").write_text("\n".join(lines))
    assert asked(tmp_path / "a.txt", chat=True) == lines


def test_written_rows_teach_only_their_answers():
    call = {"type": "function", "function": {"name": "f", "arguments": {"n": 1.5, "s": "", "z": None}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    tools = ({"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}},)
    history = (*chat("a", "wrong", "b"), calling, {"role": "tool", "content": "{}"})
    answers = [calling, "wrong", "true", '[{"name": "f", "arguments": {}}]', '{"role": "assistant"}']
    rows = [Row(Prompt(messages=history, tools=tools), answer) for answer in answers]
    read = load_task([json.loads(json.dumps(row_to_record(row))) for row in rows]).rows
    assert [(row.prompt, row.answer) for row in read] == [(row.prompt, row.answer) for row in rows]
