"""OpenTelemetry spans, in the GenAI conventions (attributes or events), OpenLLMetry's and OpenInference's."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from rasteer.tasks.fields import Fields, Keys, has_prompt
from rasteer.tasks.limits import MAX_NESTING
from rasteer.tasks.notes import SkippedRowError
from rasteer.tasks.values import Numeral, decoded, is_blank

_PREFIXES = ("gen_ai.", "llm.", "openinference.", "session.")
_MODEL_CALLS = (None, "chat", "text_completion", "completion", "generate_content", "LLM")
_IMAGE_AND_TOOL_PARTS = ("image", "image_url", "tool_use", "tool_result")
_PART_TYPES = ("text", "input_text", "output_text", "thinking", *_IMAGE_AND_TOOL_PARTS)
_EVENT_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}


def exported_spans(keys: Keys) -> list[object] | None:
    """The spans in a line of OTLP JSON. Log records that one span emitted become that span's events."""
    spans = _under(keys, "resource_spans", "scope_spans", "spans")
    spans += [item for item in _under(keys, "spans") if "span_id" in Keys(item)]
    spans += _under(keys, "batches", "scope_spans", "spans")
    records = _under(keys, "resource_logs", "scope_logs", "log_records")
    for span_id, group in groupby(records, lambda record: Keys(record).get("span_id")):
        events = list(group)
        spans.append({"span_id": span_id, "trace_id": Keys(events[0]).get("trace_id"), "events": events})
    return spans or None


def _under(keys: Keys, name: str, *deeper: str) -> list[object]:
    items = keys.get(name)
    if not isinstance(items, list):
        return []
    return [inner for item in items for inner in _under(Keys(item), *deeper)] if deeper else list(items)


def span(fields: Fields) -> Fields:
    if has_prompt(fields):
        return fields
    keys = Keys(fields)
    dotted = {name: value for name, value in fields.items() if "." in name and not is_blank(value)}
    flat = {name.removeprefix("attributes."): value for name, value in dotted.items()}
    flat |= _pairs(keys.get("attributes", "span_attributes", "tags"))
    events = [Keys(event) for event in _as_list(keys.get("events"))]
    for event in events:
        flat |= _pairs(event.get("attributes"))
    known = {name: value for name, value in flat.items() if f"{name}.".startswith(_PREFIXES)}
    attributes = Keys(_nested(known))
    if not attributes.mapping and not events and keys.at("span_id", "context.span_id") is None:
        return fields
    logged = _from_attributes(attributes)
    if not logged["messages"]:
        logged |= _from_events(events)
    if not logged["messages"] and keys.is_given("input", "inputs", "request", "contents", "chat"):
        return fields
    operation = attributes.at("gen_ai.operation.name", "openinference.span.kind", "llm.request.type")
    if operation not in _MODEL_CALLS or not logged["messages"]:
        raise SkippedRowError("that record no call of a model, or not its messages")
    session = attributes.at("gen_ai.conversation.id", "session.id")
    trace = keys.at("trace_id", "context.trace_id")
    return fields | logged | {"conversation_id": session or trace, "is_request": True}


def _from_attributes(attributes: Keys) -> Fields:
    sent = attributes.at("gen_ai.input.messages", "llm.input_messages", "gen_ai.prompt", "llm.prompts")
    turns = _as_list(sent) or ([] if sent is None else [sent])
    reply = attributes.at("gen_ai.output.messages", "llm.output_messages", "gen_ai.completion")
    replies = [_turn(item, "assistant") for item in _as_list(reply) if isinstance(item, Mapping)]
    instructions = attributes.at("gen_ai.system_instructions")
    tools = attributes.at("gen_ai.tool.definitions", "llm.request.functions", "llm.tools")
    tools = _as_list(tools or attributes.at("llm.invocation_parameters.tools"))
    return {
        "messages": [_turn(item, "user") for item in turns],
        "system_instructions": _as_list(instructions) or instructions,
        "tools": [Keys(_dotted(tool)).at("tool.json_schema") or tool for tool in tools],
        "response": replies[0] if replies else reply,
    }


def _turn(item: object, role: str) -> Fields:
    """`role` is for a turn that names none."""
    turn: Fields = _dotted(item) if isinstance(item, Mapping) else {"content": item}
    turn = {"role": role, **(turn["message"] if isinstance(turn.get("message"), Mapping) else turn)}
    return turn | {"content": _content(turn.get("content"))}


def _content(content: object) -> object:
    """An attribute cannot hold objects, so a list of parts is written as JSON text."""
    parts = [Keys(part) for part in _as_list(content)]
    are_parts = parts and all(
        part.get("type") in _PART_TYPES or set(part.mapping) in ({"text"}, {"toolUse"}, {"toolResult"})
        for part in parts
    )
    return [part.mapping for part in parts] if are_parts else content


def _from_events(events: list[Keys]) -> Fields:
    """The older conventions give each turn, and each choice of reply, as an event."""
    turns, replies = [], []
    for event in events:
        attributes = _pairs(event.get("attributes"))
        name = str(attributes.get("event.name") or event.get("event_name", "name"))
        body = _value(event.get("body")) or attributes.get("gen_ai.event.content") or attributes
        content = Keys(body)
        if name in _EVENT_ROLES:
            turns.append(_event_turn(content, _EVENT_ROLES[name]))
        elif name == "gen_ai.choice":
            message = content.get("message")
            is_turn = Keys(message).is_given("role", "content", "tool_calls")
            turn = _event_turn(Keys(message if is_turn else {"content": message}), "assistant")
            replies.append(turn | {"finish_reason": content.get("finish_reason")})
    is_recorded = any(turn["content"] for turn in turns)
    return {"messages": turns if is_recorded else [], "response": replies[0] if replies else None}


def _event_turn(body: Keys, role: str) -> Fields:
    return {
        "role": role,
        "content": _content(body.get("content")),
        "tool_calls": body.get("tool_calls"),
        "tool_call_id": body.get("id") if role == "tool" else None,
    }


def _as_list(value: object) -> list[Any]:
    items = decoded(value)
    return items if isinstance(items, list) else []


def _pairs(attributes: object) -> Fields:
    """Attributes are an object in an SDK's JSON, and a list of keys and values in OTLP's and Jaeger's."""
    attributes = decoded(attributes)
    if isinstance(attributes, Mapping):
        return dict(attributes)
    pairs = [pair for pair in _as_list(attributes) if isinstance(pair, Mapping)]
    return {str(pair.get("key")): _value(pair.get("value")) for pair in pairs}


def _value(value: object) -> object:
    """OTLP wraps each value in the name of its type."""
    if not isinstance(value, Mapping) or len(value) != 1:
        return value
    [(kind, inner)] = value.items()
    if kind == "arrayValue":
        return [_value(item) for item in _as_list(Keys(inner).get("values"))]
    if kind == "kvlistValue":
        return _pairs(Keys(inner).get("values"))
    if kind == "intValue":
        return Numeral(inner)
    return inner if kind in ("stringValue", "boolValue", "doubleValue") else value


def _dotted(item: Any) -> Any:
    """OpenInference keeps dotted names inside its lists."""
    if not isinstance(item, Mapping) or not any("." in str(name) for name in item):
        return item
    flat = {key: [*map(_dotted, value)] if isinstance(value, list) else value for key, value in item.items()}
    return _nested(flat)


def _nested(flat: Mapping[str, object], depth: int = 0) -> Any:
    """{"a.0.b": 1} as {"a": [{"b": 1}]}."""
    tree: Fields = {}
    branches: dict[str, Fields] = {}
    for name, value in flat.items():
        first, dot, rest = str(name).partition(".")
        if dot and depth < MAX_NESTING:
            branches.setdefault(first, {})[rest] = value
        else:
            tree[first] = value
    # Beside the messages in `gen_ai.prompt`, a `gen_ai.prompt.name` is of no use.
    tree = {name: _nested(branch, depth + 1) for name, branch in branches.items()} | tree
    numbers = sorted((name for name in tree if name.isdecimal()), key=lambda name: (len(name), name))
    return [tree[number] for number in numbers] if numbers and depth else tree
