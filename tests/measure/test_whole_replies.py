"""A chat row is right only if the model writes the reply and ends its turn."""

import json
from itertools import permutations

import pytest
from plain import greedy, scripted
from tiny import CHAT_TEMPLATE, tiny_model, tiny_tokenizer

import rasteer
from rasteer.measure.accuracy import Outcome, encoding_warnings, score_change
from rasteer.measure.examples import encode_rows
from rasteer.model.chat.encoding import Encoder
from rasteer.model.execution.runner import Runner
from rasteer.patches.change import Change
from rasteer.scoring.json_values import same_values
from rasteer.tasks import Prompt, Row, load_rule


def chat(answer, question="q"):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def accuracy(pieces, row, match):
    """Of a model that writes these pieces after any prompt that ends in a line break."""
    script = ["Ċ", *(piece.replace(" ", "Ġ") for piece in pieces if piece != "<|end|>")]
    return rasteer.evaluate(scripted(script), [row], split="all", match=match).accuracy


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([" red", "<|end|>"], {"text": 1, "tokens": 1, "prefix": 1}),
        ([" red", ",", " blue", "<|end|>"], {"text": 0, "tokens": 0, "prefix": 1}),
        ([" red", " ", "<|end|>"], {"text": 0, "tokens": 0, "prefix": 1}),
        ([" ", "r", "e", "d", "<|end|>"], {"text": 1, "tokens": 0, "prefix": 1}),
        ([" ", "r", "<|end|>"], {"text": 0, "tokens": 0, "prefix": 0}),
    ],
)
def test_the_reply_must_be_followed_by_the_end_of_turn(pieces, expected):
    assert {match: accuracy(pieces, chat(" red"), match) for match in expected} == expected


def test_a_wrong_reply_is_shown_and_written_whole(tmp_path):
    model, file = scripted(["Ċ", "a", "b", "c"]), tmp_path / "replies.jsonl"
    assert rasteer.evaluate(model, [chat("x")]).examples[0]["reply"] == "abc"
    rasteer.evaluate(model, [chat("x"), chat("abc", "r")], output=file)
    written = [json.loads(line) for line in file.read_text().splitlines()]
    assert [(row["reply"], row["correct"]) for row in written] == [("abc", False), ("abc", True)]


@pytest.mark.parametrize("tools", [(), ({"function": {"name": "f"}},)])
def test_markup_that_may_begin_a_call_is_not_taken_for_a_thought(tools):
    row = Row(Prompt(messages=tuple(chat("")["messages"][:1]), tools=tools), "No")
    tokenizer = tiny_tokenizer(chat_template="{{ tools }}" + CHAT_TEMPLATE)
    examples = encode_rows(Encoder(tokenizer, tiny_model(), False), [row, row])
    for start, is_warned in [("<tool_call>", not tools), ("<think>", True)]:
        assert bool(encoding_warnings(examples, [Outcome(False, False, -1, start)] * 2)) == is_warned


def test_raw_prompts_and_begun_turns_need_no_end():
    begun = {"messages": chat("So\n")["messages"], "answer": " red"}
    for row in ({"prompt": "q\n", "answer": " red"}, begun):
        assert accuracy([" red", ",", " blue"], row, "text") == 1


@pytest.mark.parametrize(("last", "expected"), [("<|end|>", 1), ("!", 0)])
def test_json_is_compared_by_value_and_must_end_too(last, expected):
    pieces = ["[", " ", "1", ".", "0", "]", last]
    assert accuracy(pieces, chat("[1]"), "json") == expected
    assert accuracy(pieces, chat("[1]"), "text") == accuracy(pieces, chat("[2]"), "json") == 0
    assert accuracy(pieces, {"prompt": "q\n", "answer": "[1]"}, "json") == 1


def test_json_needs_an_answer_that_holds_some():
    with pytest.raises(rasteer.InputError, match="row 1"):
        accuracy(["a"], chat("plain words"), "json")


@pytest.mark.parametrize(
    ("answer", "reply", "equal"),
    [
        ('{"a": 1, "b": [true, null]}', '{\n "b":[true,null],"a":1.0}\n', True),
        ('{"a": "é"}', '{"a": "\\u00e9"}', True),
        ('<call>\n{"a": 1}\n</call>', '<call> {"a":1}</call>', True),
        ('<call>{"a": 1}</call>', '{"a": 1}', False),
        ('{"a": 1}', '{"a": true}', False),
        ('{"a": 1}', '{"a": "1"}', False),
        ('{"a": "x y"}', '{"a": "x  y"}', False),
        ("[1, 2]", "[2, 1]", False),
        ('{"a": 1}', '{"a": 1} or so', False),
        ('{"a": 1}', '{"b": {"a": 1}', False),
        ("12", "12.0", True),
    ],
)
def test_equal_values(answer, reply, equal):
    assert same_values(answer, reply, whole=True) == equal


def test_scores_agree_with_plain_greedy_decoding():
    model, tokenizer = tiny_model("llama", seed=3), tiny_tokenizer()
    letters = tokenizer.convert_tokens_to_ids([*"QWXZ", "<|end|>"])
    model.lm_head.weight.data[[token for token in range(len(tokenizer)) if token not in letters]] = 0
    model.lm_head.weight.data[0] = -model.lm_head.weight.data[letters[:-1]].mean(0)
    rows, ended = [], []
    for number in range(60):
        turns = [{"role": "user", "content": f"{number} {chr(40 + number)}"}]
        written = greedy(model, tokenizer.apply_chat_template(turns, add_generation_prompt=True).input_ids, 4)
        text = tokenizer.decode(written[: written.index(0) if 0 in written else 3])
        if text:
            ended.append(0 in written)
            rows.append(chat(text, turns[0]["content"]) | {"group": str(len(rows))})
    assert len(set(ended)) == 2
    assert list(rasteer.evaluate((model, tokenizer), rows, split="all").groups.values()) == ended


@pytest.mark.parametrize(
    ("pieces", "answers", "expected"),
    [
        (["r", "e", "d", "<|end|>"], ["blue", "red"], 1),
        (["r", "e", "<|end|>"], ["red", "re"], 1),
        (["r", "e", "d", "<|end|>"], ["blue", "re"], 0),
        (["e", "Ì", "ģ", "<|end|>"], ["\u00e9"], 1),  # The bytes of a combining accent.
        (["Ã", "©", "<|end|>"], ["e\u0301"], 1),
        (["e", "<|end|>"], ["\u00e9"], 0),
    ],
)
def test_any_listed_answer_counts_with_accents_in_either_form(pieces, answers, expected):
    task = [{"messages": chat("")["messages"][:1], "answer": answers}]
    assert rasteer.evaluate(scripted(["Ċ", *pieces[:-1]]), task, split="all").accuracy == expected


@pytest.mark.parametrize("match", ["text", "json"])
def test_calls_count_in_any_order_but_keep_their_own_arguments(match):
    template = CHAT_TEMPLATE.replace(
        "{{ c.function | tojson }}",
        "{{ c.function.name }}{{ c.function.arguments | tojson }}{{ '' if loop.last else ';' }}",
    )
    calls = [{"function": {"name": name, "arguments": {"n": n}}} for n, name in enumerate("ffgh")]
    row = Row(
        Prompt(messages=tuple(chat("")["messages"][:1])),
        {"role": "assistant", "content": "", "tool_calls": calls},
    )
    (example,) = encode_rows(
        Encoder(tiny_tokenizer(chat_template=template), tiny_model(), False), [row], match
    )
    written = ['f{"n": 0}', 'f{"n": 1}', 'g{"n": 2}', 'h{"n": 3}']
    assert all(example.scorer.judge(";".join(order), True) for order in permutations(written))
    for wrong in (written[:3], [*written, written[0]], [*written[:2], 'h{"n": 2}', 'g{"n": 3}']):
        assert example.scorer.judge(";".join(wrong), True) is False


TAGS = CHAT_TEMPLATE.replace(
    "{{ c.function | tojson }}",
    "<{{ c.function.name }}>{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }};{% endfor %}!",
)
TOOL = {"name": "f", "parameters": {"properties": {"a": {"type": "number"}, "c": {"default": 5}}}}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"function": {"name": "f", "arguments": {"a": 2}}}],
}


@pytest.mark.parametrize(
    ("reply", "is_right"),
    [("<f>a=2.0;!", True), ("<f>c=5;a=2;!", True), ("<f>c=6;a=2;!", False), ("Hi", False)],
)
def test_a_local_call_is_judged_as_a_call_and_a_reward_gets_it_parsed(reply, is_right):
    tokenizer = tiny_tokenizer(chat_template=TAGS)
    row = Row(Prompt(messages=tuple(chat("")["messages"][:1]), tools=({"function": TOOL},)), CALL)
    encoder = Encoder(tokenizer, tiny_model(), False)
    (example,) = encode_rows(encoder, [row])
    assert example.scorer.judge(reply, True) == is_right
    assert (example.scorer.judge(reply[:1], False) is False) == (reply == "Hi")
    reward = load_rule(lambda completions, **_: [float("tool_calls" in completions[0][0])])
    assert encode_rows(encoder, [row], rule=reward)[0].scorer.judge(reply, True) == (reply != "Hi")


def test_a_rule_judges_the_whole_reply_which_must_end():
    model = scripted(["Ċ", "a", "?", "Ġ", "B", "!"])

    def evaluated(rule, rows=("q",), **options):
        return rasteer.evaluate(model, list(rows), validate=rule, chat=True, **options)

    assert [evaluated(f"max-sentences:{most}").accuracy for most in (1, 2)] == [0, 1]
    cut = evaluated("max-sentences:2", max_new_tokens=2)
    assert (cut.accuracy, cut.cut_off, cut.failing[0]["reply"]) == (0, 1, "a?")
    marked = [{"prompt": "q", "last": "!", "split": "test"}, {"prompt": "r", "last": "?", "split": "train"}]
    assert [
        evaluated(lambda output, last: output[-1] == last, marked, split=split).accuracy
        for split in ("test", "all")
    ] == [1, 0.5]


def test_rows_with_rules_and_with_answers_mix_and_no_verdict_of_a_rule_is_cached():
    runner = Runner(*scripted(["Ċ", "A", "B"]))
    prompt = Prompt(messages=tuple(chat("")["messages"][:1]))
    rows = [Row(prompt, "", rules=("contains:C",)), Row(prompt, "AB"), Row(prompt, "", rules=("contains:B",))]

    def scored(rule=None):
        outcomes = score_change(runner, encode_rows(runner.encoder, rows, rule=rule), Change(), "Scoring")
        assert {outcome.said for outcome in outcomes} == {"AB"}
        return [outcome.correct("text") for outcome in outcomes]

    assert scored() == scored(load_rule(lambda output: True)) == [False, True, True]
    assert not any(scored(load_rule(lambda output: False)))
