"""Comparing, showing and checking tool calls."""

import pytest

from rasteer.tasks import Prompt
from rasteer.tasks.calls import Call, same_turn, schema_errors, shown_turn, turn_of, ungrounded_arguments
from rasteer.tasks.failures import describe_failure

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "default": "Paris"},
        "days": {"type": "number", "default": 1},
        "unit": {"anyOf": [{"enum": ["C", "F"]}, {"type": "null"}], "default": None},
        "wind": {"type": "boolean"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}},
    },
    "required": ["city"],
    "$defs": {"Stop": {"properties": {"town": {"type": "string"}, "nights": {"default": 1}}}},
}
TOOLS = ({"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},)


def call(**arguments):
    return turn_of("", [Call("weather", arguments)])


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        (call(city="Oslo", days=2), call(days=2.0, city="Oslo"), True),
        (call(city="Oslo"), call(city="Oslo", days=1, unit=None), True),
        (call(stops=[{"town": "A"}]), call(stops=[{"town": "A", "nights": 1}]), True),
        (call(city="Caf\u00e9"), turn_of("", [Call("weather", '{"city": "Cafe\\u0301"}')]), True),
        (turn_of("", [Call("a", {}), Call("b", {})]), turn_of("", [Call("b", {}), Call("a", {})]), True),
        ("Yes", turn_of(" Yes\n"), True),
        (call(city="Paris"), call(), False),
        (call(city="Oslo"), call(city="Oslo", days=2), False),
        (call(days=True), call(days=1), False),
        (call(days="2"), call(days=2), False),
        (call(stops=[1, 2]), call(stops=[2, 1]), False),
        (turn_of("", [Call("a", {})] * 2), turn_of("", [Call("a", {})]), False),
        (call(city="Oslo"), 'weather(city="Oslo")', False),
    ],
)
def test_same_turn(a, b, same):
    assert same_turn(a, b, TOOLS) == same_turn(b, a, TOOLS) == same


def test_shown_turn():
    assert shown_turn(call(city="Tromsø", wind=True)) == 'weather(city="Tromsø", wind=true)'
    assert shown_turn(turn_of("Wait.", [Call("a", {}), Call("b", "{oops")])) == "Wait.\na()\nb({oops)"
    assert shown_turn(turn_of(" Hi ")) == " Hi "


def test_schema_errors():
    assert schema_errors(call(city="Oslo"), TOOLS) == schema_errors("Hi", TOOLS) == []
    assert schema_errors(turn_of("", [Call("rain", {})]), TOOLS) == ["there is no tool named rain"]
    assert sorted(schema_errors(call(days="two", town="A"), TOOLS)) == [
        'weather: "city" is a required property',
        'weather: for days, "two" is not of type "number"',
        "weather: there is no argument named town",
    ]
    odd = [{"name": "weather", "parameters": {"type": "dict", "properties": {"city": {"type": "str"}}}}]
    assert schema_errors(call(city="Oslo"), odd) == []


@pytest.mark.parametrize(
    ("asked", "arguments", "invented"),
    [
        ("NEW  york, for 2 days", {"city": "New York", "days": 2.0, "unit": "F", "wind": True}, []),
        ("Weather?", {"city": "Paris", "days": 1}, []),
        ("北京天气", {"city": "北京"}, []),
        ("Oslos Wetter, 1,5 Tage", {"city": "Oslo", "days": 1.5}, []),
        ("For 1,000 days", {"days": 1000}, []),
        ("My plan for 15 days", {"city": "LA", "days": 5}, ["city", "days"]),
        ("Via Bergen", {"stops": [{"town": "Bergen", "nights": 1}]}, []),
        ("Via Bergen", {"stops": [{"town": "Bergen"}, {"town": "Voss"}]}, ["stops"]),
    ],
)
def test_ungrounded_arguments(asked, arguments, invented):
    prompt = Prompt(messages=({"role": "user", "content": asked},), tools=TOOLS)
    assert ungrounded_arguments(prompt, call(**arguments)) == [("weather", k, arguments[k]) for k in invented]


@pytest.mark.parametrize(
    ("wrong", "right", "kind"),
    [
        (call(city="Rome"), "Which city?", "called weather where a question was due"),
        (call(city="Rome"), "Hello! How can I help?", "called weather where no call was due"),
        (call(city="Rome"), "Hello.", "called weather where no call was due"),
        (call(city="Rome"), None, "invented a value for city"),
        (call(city="Rome", days=1), call(city="Oslo"), "invented a value for city"),
        (call(city="Bergen"), call(city="Oslo"), "gave a wrong value for city"),
        (call(city="Oslo", wind=1), call(city="Oslo", wind=True), "invented a value for wind"),
        (call(city="Oslo"), call(city="Oslo", days=2), "left out days"),
        (call(city="Oslo", wind=True), call(city="Oslo"), "added wind"),
        (call(city="Oslo"), None, "called weather wrongly"),
        (call(), None, "gave weather arguments that it does not take"),
        (turn_of("", [Call("rain", {})]), None, "called rain, which is no tool"),
        (turn_of("", [Call("rain", {})]), call(), "called rain where weather was due"),
        (turn_of("", [Call("weather", {})] * 2), call(), "made an extra call of weather"),
        (call(), turn_of("", [Call("weather", {}), Call("rain", {})]), "left out a call of rain"),
        ("It is sunny weather, I think.", call(), "made no call where weather was due"),
        ('<call>{"name": "weather", "argu', call(), "wrote a call that cannot be read"),
        (turn_of("delivery"), turn_of("login"), "delivery for login"),
        ("delivery", None, "said delivery"),
        ("It is in the post today.", "We have not sent it yet.", "said something else"),
    ],
)
def test_describe_failure(wrong, right, kind):
    prompt = Prompt(messages=({"role": "user", "content": "From Bergen to Oslo"},), tools=TOOLS)
    assert describe_failure(prompt, wrong, right) == kind
