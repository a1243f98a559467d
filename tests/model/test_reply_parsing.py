"""A reply's text read back as a turn, in each syntax in which templates write tool calls."""

import random

import pytest
from chat_shapes import MARKERS, SHAPES, template
from tiny import tiny_tokenizer

from rasteer.model.chat.encoding import Encoder, ModelSpec
from rasteer.tasks import Prompt
from rasteer.tasks.calls import Call, turn_of

NAME, ARGUMENTS = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}"
BARE = "{{ v if v is string else v | tojson }}"
QUOTED = "{{ '<q>' + v + '<q>' if v is string else v | tojson }}"


def calls(call, before="", between="", after=""):
    return template(
        f"{{{{ m.content }}}}{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{call}"
        f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}{{% endif %}}"
    )


def pairs(pair, between=""):
    return (
        f"{{% for k, v in c.function.arguments.items() %}}{pair}"
        f"{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}"
    )


SYNTAXES = {
    "object in tags": calls(f'<tc>\n{{"name": "{NAME}", "arguments": {ARGUMENTS} }}\n</tc>', between="\n"),
    "bare object": calls(f'{{"name": "{NAME}", "parameters": {ARGUMENTS} }}', "\n", "; "),
    "list with ids": calls(
        f'{{"args": {ARGUMENTS}, "tool": "{NAME}", "id": "{{{{ c.id }}}}"}}', "[CALLS] [", ", ", "]"
    ),
    "quoted arguments": calls(
        f'<tc>{{"name": "{NAME}", "arguments": {{{{ c.function.arguments | tojson | tojson }}}} }}</tc>'
    ),
    "name, then object": calls(f"[CALL]{NAME}[ID]call{{{{ c.id }}}}[ARGS]{ARGUMENTS}"),
    "name as the key": calls(f'{{"{NAME}": {ARGUMENTS} }}', "<tools>[", ", ", "]</tools>"),
    "Python's repr": calls(f"<tc {{{{ loop.index }}}}>{NAME}\n{{{{ c.function.arguments }}}}</tc>"),
    "tags on lines": calls(f"<fn={NAME}>\n" + pairs(f"<p={{{{ k }}}}>\n{BARE}\n</p>\n") + "</fn>\n"),
    "key and value tags": calls(f"<tc>{NAME}" + pairs("<k>{{ k }}</k><v>{{ v }}</v>") + "</tc>"),
    "own names as tags": calls(f"<{NAME}>" + pairs(f"<{{{{ k }}}}>{BARE}</{{{{ k }}}}>") + f"</{NAME}>"),
    "typed tags": calls(
        f'<fn name="{NAME}">'
        + pairs(f'<p name="{{{{ k }}}}" text="{{{{ v is string }}}}">{BARE}</p>')
        + "</fn>"
    ),
    "Python": calls(f"{NAME}(" + pairs("{{ k }}={{ v | tojson }}", ", ") + ")", "<py>[", ", ", "]</py>"),
    "Python, all quoted": calls(f"{NAME}(" + pairs('{{ k }}="{{ v }}"', ", ") + ")", "[", ", ", "]"),
    "quote tokens": calls(f"<tc>call:{NAME}{{{{ '{{' }}}}" + pairs(f"{{{{ k }}}}:{QUOTED}", ",") + "}</tc>"),
}
TYPES = {"city": "string", "zip": "string", "n": "integer", "from": "boolean", "at": "array", "o": "object"}
VALUES = {
    "city": ["New York", "", " l'Aquila, (é) ", "a\nb}"],
    "zip": ["123", "true"],
    "n": [-3, 0],
    "from": [False, True],
    "at": [[1.5, "a, b"], []],
    "o": [{"k": {"z": None}}],
}
PARAMETERS = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = tuple({"type": "function", "function": {"name": n, "parameters": PARAMETERS}} for n in ("f", "g.h"))
PROMPT = Prompt(messages=({"role": "user", "content": "Hello"},), tools=TOOLS)
ONE_CALL = turn_of("", [Call("f", {"city": "Oslo", "n": 2})])


def encoder_for(source):
    tokenizer = tiny_tokenizer(chat_template=source)
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    return Encoder(tokenizer, ModelSpec(None, None, len(tokenizer)), False)


def random_turn(rng):
    def arguments():
        return {key: rng.choice(VALUES[key]) for key in rng.sample(list(VALUES), rng.randrange(4))}

    made = [Call(rng.choice(["f", "g.h"]), arguments()) for _ in range(rng.randrange(4))]
    return turn_of(rng.choice(["", "One moment."]) if made else "See [1] and f(x) {a}.", made)


@pytest.mark.parametrize("source", SYNTAXES.values(), ids=SYNTAXES)
def test_parsing_undoes_the_template(source):
    encoder, rng = encoder_for(source), random.Random(0)
    for turn in (random_turn(rng) for _ in range(30)):
        assert encoder.parse_reply(PROMPT, encoder.reply(PROMPT, turn, "a row").text) == turn


@pytest.mark.parametrize("source", SYNTAXES.values(), ids=SYNTAXES)
def test_a_call_that_is_cut_short_stays_as_content(source):
    encoder = encoder_for(source)
    text = encoder.reply(PROMPT, ONE_CALL, "a row").text.rstrip()
    for end in range(len(text)):
        assert encoder.parse_reply(PROMPT, text[:end]) == turn_of(text[:end])


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_what_a_template_puts_around_a_reply_is_not_content(shape):
    encoder = encoder_for(shape.source)
    for turn in (turn_of("7"), ONE_CALL):
        assert encoder.parse_reply(PROMPT, encoder.reply(PROMPT, turn, "a row").text) == turn


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        ("object in tags", '<tc>{"arguments":{"city":"Oslo",\n "n":2},"name":"f"}</tc>'),
        ("object in tags", '<tc>{"name": "f", "arguments": "{\\"city\\": \\"Oslo\\", \\"n\\": 2}"}</tc>'),
        (
            "bare object",
            '<|python_tag|>{"type": "function", "name": "f", "parameters": {"city": "Oslo", "n": 2}}',
        ),
        ("list with ids", '[CALLS][{"tool": "f", "args": {"city": "Oslo", "n": 2}}]'),
        ("tags on lines", "<fn=f><p=city>Oslo</p><p=n>2.0</p></fn>"),
        ("Python", "<py>[f(city = 'Oslo',n=2)]</py>"),
        ("Python, all quoted", '[f(city="Oslo", n=2)]'),
    ],
)
def test_a_model_may_space_and_quote_a_call_otherwise(syntax, text):
    assert encoder_for(SYNTAXES[syntax]).parse_reply(PROMPT, text) == ONE_CALL


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "f", "arguments": {}}',
        "<tc>{'name': 'f', 'arguments': {}}</tc>",
        '<tc>{"name": "f", "arguments": [1]}</tc>',
        '<tc>{"arguments": {}}</tc>',
        "<tc>" + "[" * 5000 + "</tc>",
    ],
    ids=range(5),
)
def test_what_a_server_would_not_take_for_a_call_is_content(text):
    assert encoder_for(SYNTAXES["object in tags"]).parse_reply(PROMPT, text) == turn_of(text)


def test_without_tools_all_is_content():
    encoder = encoder_for(SYNTAXES["object in tags"])
    text = encoder.reply(PROMPT, ONE_CALL, "a row").text
    for prompt in (Prompt(messages=PROMPT.messages), Prompt("Raw text")):
        assert encoder.parse_reply(prompt, text) == turn_of(text)
