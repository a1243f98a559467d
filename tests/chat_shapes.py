"""Small chat templates, written for these tests, with the shapes that published ones have."""

from typing import NamedTuple

MARKERS = ["<eot>", "<call>", "<final>", "</final>", "<next>", "<stop>", "<done>"]
CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "CALL {{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
)
TOOLS = "{% for t in tools or [] %}TOOL {{ t.function.name }};{% endfor %}"
HEADER = "<|start|>assistant\n"


def template(
    reply="{{ m.content }}" + CALLS, end="<|end|>\n", opening=HEADER, first=TOOLS, last="", other=None
):
    other = other or "<|start|>{{ m.role }}\n{{ m.content }}" + end
    source = (
        f"{first}{{% for m in messages %}}{{% if m.role == 'assistant' %}}{HEADER}{reply}{end}"
        f"{{% else %}}{other}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{opening}{{% else %}}{last}{{% endif %}}"
    )
    return source.replace("\n", '{{ "\\n" }}')


def bracketed(ask="{{ m.content }}", before="", after=""):
    return (
        TOOLS + "{% for m in messages %}{% if m.role == 'assistant' %}"
        f"{{{{ '{before}' }}}}{{{{ m.content }}}}{CALLS}{{{{ '{after}' }}}}<|end|>"
        f"{{% else %}}{ask}{{% endif %}}{{% endfor %}}"
    )


class Shape(NamedTuple):
    """How the reply 7 is written. If `is_prefix`, the prompt's rendering starts the finished chat's."""

    source: str
    text: str = "7"
    end: str = "<|end|>"
    is_prefix: bool = True
    call: str = 'CALL lamp{"level": 3}'
    call_end: str = ""


CALL = Shape("").call
ASK = "[ASK]{{ m.content }}[REPLY]"
MOVED_SYSTEM = (
    "{% if m.role != 'system' %}[ASK]{% if loop.last and messages[0].role == 'system' %}"
    "{{ messages[0].content }}: {% endif %}{{ m.content }}[REPLY]{% endif %}"
)
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
SWITCH = "{% if enable_thinking is false %}" + EMPTY_THOUGHT + "{% else %}<think>\n{% endif %}"
OWN_THOUGHT = "<think>\n{{ m.reasoning_content }}\n</think>\n\n{{ m.content }}" + CALLS
CHANNELS = (
    "{% if m.tool_calls %}" + CALLS + "<call>{% else %}<final>{{ m.content }}"
    "{{ '<stop>' if loop.last else '<eot>' }}{% endif %}"
)
OTHERS_END = "<|start|>{{ m.role }}\n{{ m.content }}<eot>"

SHAPES = {
    "plain": Shape(template()),
    "own end of turn": Shape(template(end="<eot>\n"), end="<eot>"),
    "eos after the last turn": Shape(template(end="<eot>", last="<|end|>"), end="<eot>"),
    "always opens the next turn": Shape(template(end="<eot>", last=HEADER), end="<eot>"),
    "trims": Shape(template("{{ m.content | trim }}" + CALLS)),
    "space before": Shape(bracketed(ASK, " "), " 7", call=f" {CALL}"),
    "spaces around": Shape(bracketed(ASK, " ", " "), " 7 ", call=f" {CALL} "),
    "system moves": Shape(bracketed(MOVED_SYSTEM), is_prefix=False),
    "system moves, space": Shape(bracketed(MOVED_SYSTEM, " "), " 7", is_prefix=False, call=f" {CALL}"),
    "wrapped reply": Shape(
        template("<final>{{ m.content }}" + CALLS + "</final>", "<eot>"),
        "<final>7</final>",
        "<eot>",
        call=f"<final>{CALL}</final>",
    ),
    "channels": Shape(template(CHANNELS, "", other=OTHERS_END), "<final>7", "<stop>", call_end="<call>"),
    "no end token": Shape(template(end="\n\n", other="{{ m.role }}: {{ m.content }}\n\n"), is_prefix=False),
    "next speaker ends": Shape(
        template(end="", other="<next>{{ m.content }}"), end="<next>", is_prefix=False
    ),
    "thought switched off": Shape(template(OWN_THOUGHT, opening=HEADER + SWITCH)),
    "thought only in the header": Shape(template(opening=HEADER + SWITCH), is_prefix=False),
    "thought spelt two ways": Shape(
        template("<think></think>{{ m.content }}" + CALLS, opening=HEADER + SWITCH), is_prefix=False
    ),
    "thought only in the reply": Shape(template(OWN_THOUGHT), EMPTY_THOUGHT + "7", call=EMPTY_THOUGHT + CALL),
    "open thought": Shape(
        template(opening=HEADER + "<think>\n"),
        "\n</think>\n\n7",
        is_prefix=False,
        call=f"\n</think>\n\n{CALL}",
    ),
    "open thought that the reply closes": Shape(
        template(OWN_THOUGHT, opening=HEADER + "<think>\n"), "\n</think>\n\n7", call=f"\n</think>\n\n{CALL}"
    ),
    "open thought in brackets": Shape(
        template(opening=HEADER + "[THINK]"), "[/THINK]7", is_prefix=False, call=f"[/THINK]{CALL}"
    ),
    "dated": Shape(template(first=TOOLS + "{{ strftime_now('%d %b %Y') }}"), is_prefix=False),
    "arguments must be text": Shape(
        template(
            "{{ m.content }}{% for c in m.tool_calls or [] %}"
            "{{ 'CALL ' + c.function.name + c.function.arguments }}{% endfor %}"
        ),
        is_prefix=False,
    ),
    "ids of nine characters": Shape(
        template(
            "{% for c in m.tool_calls or [] if c.id | length != 9 %}{{ raise_exception('id') }}{% endfor %}"
            "{{ m.content }}" + CALLS
        ),
        is_prefix=False,
    ),
}
