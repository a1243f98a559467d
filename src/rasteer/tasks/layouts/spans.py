"""OpenTelemetry spans, in the GenAI conventions (attributes or events), OpenLLMetry's and OpenInference's."""

import re
from collections.abc import Mapping
from itertools import groupby, product
from typing import Any

from rasteer.tasks.fields import Fields, Keys, has_prompt
from rasteer.tasks.layouts.apis import NO_MODEL_CALL, find_request
from rasteer.tasks.limits import MAX_NESTING
from rasteer.tasks.notes import IgnoredRowError
from rasteer.tasks.replies import logged_reply
from rasteer.tasks.values import Numeral, decoded, is_blank, listed

_PREFIXES = ("gen_ai.", "llm.", "openinference.", "session.", "ai.", "gcp.", "model_request_parameters.")
_MODEL_CALLS = (None, "chat", "text_completion", "completion", "generate_content", "LLM")
_PART_TYPE = re.compile(r"(input_|output_)?(text|image|audio|file)(_url)?|thinking|tool[_-](use|call|result)")
_REPLY_PATHS = ("gen_ai.output.messages", "llm.output_messages", "gen_ai.completion")
_TOOL_PATHS = (
    *("gen_ai.tool.definitions", "llm.request.functions", "llm.tools", "llm.invocation_parameters.tools"),
    "ai.prompt.tools",
)
_EVENT_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}


def exported_spans(keys: Keys) -> list[object] | None:
    """The spans in a line of OTLP JSON. Log records that one span emitted become that span's events."""
    spans = [item for item in _under(keys, "spans") if "span_id" in Keys(item)]
    for outer, inner in product(
        ("resource_spans", "batches"), ("scope_spans", "instrumentation_library_spans")
    ):
        spans += _under(Keys(keys.get("trace") or keys.mapping), outer, inner, "spans")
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
    is_traced = any(f"{name}.".startswith(_PREFIXES) for name in flat)
    if not is_traced and not events and keys.at("span_id", "context.span_id") is None:
        return fields
    logged = read_attributes(flat)
    if not logged["messages"]:
        logged |= _from_events(events)
    if not logged["messages"] and keys.is_given("input", "inputs", "request", "contents", "chat"):
        return fields
    if not logged["messages"]:
        raise IgnoredRowError(NO_MODEL_CALL)
    status = str(keys.at("status.code", "status.status_code", "status_code") or flat.get("otel.status_code"))
    conversation = flat.get("gen_ai.conversation.id") or flat.get("session.id")
    failure = flat.get("error.type") or status == "2" or "ERROR" in status.upper()
    trace = keys.at("trace_id", "context.trace_id")
    return fields | logged | {"conversation_id": conversation or trace, "error": failure, "is_request": True}


def read_attributes(flat: Fields) -> Fields:
    """The request, the response and the stop reason in a span's attributes, under their dotted names."""
    attributes = Keys(
        _nested({name: item for name, item in flat.items() if f"{name}.".startswith(_PREFIXES)})
    )
    operation = attributes.at("gen_ai.operation.name", "openinference.span.kind", "llm.request.type")
    # Vercel's AI SDK has a span for a whole run of steps, and within it a `doGenerate` for each call.
    if operation not in _MODEL_CALLS or ".do" not in str(attributes.at("ai.operation_id") or ".do"):
        raise IgnoredRowError(NO_MODEL_CALL)
    sent = attributes.at("gen_ai.input.messages", "llm.input_messages", "gen_ai.prompt", "ai.prompt.messages")
    # Google's ADK logs its request whole.
    sent = sent or attributes.at("gcp.vertex.agent.llm_request") or _only_prompt(attributes)
    request = find_request(Keys({"input": sent}), "span") or {}
    instructions = attributes.at("gen_ai.system_instructions")
    return request | {
        "messages": [read_turn(turn) for turn in request.get("messages", ())],
        "system_instructions": _as_list(instructions) or instructions,
        "tools": request.get("tools") or _tools(attributes) or Keys(flat.get("input.value")).get("tools"),
        "response": _response(attributes),
        "finish_reason": _stop_reason(attributes, flat.get("output.value")),
    }


def _only_prompt(attributes: Keys) -> object:
    prompts = _as_list(attributes.at("llm.prompts"))
    return Keys(prompts[0]).at("prompt.text") or prompts[0] if len(prompts) == 1 else None


def _tools(attributes: Keys) -> list[object]:
    pydantic_ai = Keys(attributes.get("model_request_parameters"))
    tools = _as_list(attributes.at(*_TOOL_PATHS))
    tools = tools or [
        *_as_list(pydantic_ai.get("function_tools")),
        *_as_list(pydantic_ai.get("output_tools")),
    ]
    return [Keys(_dotted(tool)).at("tool.json_schema") or tool for tool in tools]


def _response(attributes: Keys) -> object:
    reply = attributes.at(*_REPLY_PATHS, "gcp.vertex.agent.llm_response")
    if turns := [read_turn(item, "assistant") for item in _as_list(reply) if isinstance(item, Mapping)]:
        return turns
    text, calls = attributes.at("ai.response.text"), attributes.at("ai.response.tool_calls")
    return reply or (
        {"role": "assistant", "content": text, "tool_calls": decoded(calls)} if text or calls else None
    )


def _stop_reason(attributes: Keys, output: object) -> object:
    """OpenInference may have the reason only in `output`, the API's whole response."""
    if (reply := logged_reply(output)) and reply.flaw:
        return "unknown"
    reasons = attributes.at(
        "gen_ai.response.finish_reasons", "llm.finish_reason", "ai.response.finish_reason"
    )
    if reason := next(iter(listed(decoded(reasons))), None):
        return reason
    limit = attributes.at("gen_ai.request.max_tokens", "llm.invocation_parameters.max_tokens")
    used = attributes.at(
        "gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion"
    )
    return "length" if limit is not None and str(limit) == str(used) else None


def read_turn(item: object, role: str = "user") -> object:
    """A turn with dotted names, or with its parts as JSON text. `role` is for one that names none."""
    if not isinstance(item, Mapping):
        return item
    turn = item if "role" in item else _dotted(item)
    turn = dict(turn["message"] if isinstance(turn.get("message"), Mapping) else turn)
    turn = turn if turn.keys() & {"role", "type"} else turn | {"role": role}
    return turn | {"content": _content(turn["content"])} if "content" in turn else turn


def _content(content: object) -> object:
    """An attribute cannot hold objects, so a list of parts is written as JSON text."""
    parts = [Keys(part) for part in _as_list(content)]
    are_parts = parts and all(
        _PART_TYPE.fullmatch(str(part.get("type")))
        or set(part.mapping) in ({"text"}, {"toolUse"}, {"toolResult"})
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
            replies.append({"response": turn, "finish_reason": content.get("finish_reason")})
    is_recorded = any(turn["content"] for turn in turns)
    return {"messages": turns if is_recorded else []} | (replies[0] if replies else {})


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
