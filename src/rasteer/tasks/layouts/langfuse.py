"""Langfuse's traces and generations. Their input and output are whatever the traced framework sent."""

from collections.abc import Mapping

from rasteer.tasks.fields import Fields, Keys, has_prompt, without
from rasteer.tasks.layouts import apis, spans
from rasteer.tasks.notes import IgnoredRowError, SkippedRowError
from rasteer.tasks.turns import STOP_REASONS
from rasteer.tasks.values import decoded, is_blank

_OTHER_TYPES = ("SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL")


def observations(keys: Keys) -> list[object] | None:
    """The generations in a trace, or else the trace itself."""
    listed = keys.at("observations", "trace.observations")
    if not isinstance(listed, list):
        return None
    trace = Keys(keys.get("trace") or keys.mapping)
    scores = keys.get("scores") or trace.get("scores")
    shared = {"session_id": trace.get("session_id", "id"), "scores": scores}
    calls = [{**shared, **item} for item in listed if Keys(item).get("type") == "GENERATION"]
    return [*calls] or ([trace.mapping] if "trace" in keys else None)


def generation(fields: Fields) -> Fields:
    keys = Keys(fields)
    if keys.get("type") in _OTHER_TYPES and keys.is_given("trace_id", "start_time", "input"):
        raise IgnoredRowError(apis.NO_MODEL_CALL)
    fields = _with_feedback(fields, decoded(keys.get("scores")))
    if keys.get("type") != "GENERATION":
        return fields
    # A generation that came by OpenTelemetry keeps its span's attributes, which hold the tools.
    metadata = Keys(keys.get("metadata"))
    logged = spans.read_attributes({**metadata.mapping, **Keys(metadata.get("attributes")).mapping})
    sent = {} if has_prompt(fields) else _request(keys.get("input"), logged["messages"])
    logged["finish_reason"] = logged["finish_reason"] or metadata.get(*STOP_REASONS)
    limit = keys.at("model_parameters.max_tokens", "model_parameters.max_completion_tokens")
    if (
        limit
        and not logged["finish_reason"]
        and str(limit) == str(keys.at("usage_details.output", "usage.output"))
    ):
        logged["finish_reason"] = "length"
    defined = Keys(keys.get("tool_definitions")).mapping.items()
    logged["tools"] = logged["tools"] or [{"name": name, **Keys(tool).mapping} for name, tool in defined]
    found = {name: value for name, value in without(logged, "messages").items() if not is_blank(value)}
    output = {"response": keys.get("output")} if "output" in keys else {}
    return found | without(fields, "input") | sent | output | {"is_request": True}


def _request(given: object, traced_turns: list[object]) -> Fields:
    sent = apis.find_request(Keys({"input": given}), "generation") or {}
    if turns := sent.get("messages") or traced_turns:
        return without(sent, "prompt") | _tools_and_turns([spans.read_turn(turn) for turn in turns])
    if not sent:
        raise SkippedRowError(apis.NO_INPUT)
    return sent


def _tools_and_turns(turns: list[object]) -> Fields:
    """LangChain's callback logs each tool's definition as a turn, and a result under its tool's name."""
    tools, kept, called = [], [], set[str]()
    for turn in turns:
        keys = Keys(turn)
        content = Keys(keys.get("content") if keys.get("role") == "tool" else None)
        is_tool = content.at("function.name") or (
            "name" in content and content.get("parameters", "input_schema")
        )
        if is_tool and "tool_call_id" not in keys:
            tools.append(content.mapping)
        else:
            kept.append({**keys.mapping, "role": "tool"} if str(keys.get("role")) in called else turn)
        if isinstance(calls := keys.get("tool_calls"), list):
            called.update(str(name) for call in calls if (name := Keys(call).at("function.name", "name")))
    return {"messages": kept} | ({"tools": tools} if tools else {})


def _with_feedback(fields: Fields, scores: object) -> Fields:
    """Under their own names, scores are read as any other column of ratings is."""
    if not isinstance(scores, list):
        return fields
    named = {
        str(score.get("name")).lower(): score.get("value") for score in scores if isinstance(score, Mapping)
    }
    thumbs = [value for name, value in named.items() if "feedback" in name or "thumb" in name]
    return without(fields, "scores") | {"feedback": min(thumbs, key=str)} if thumbs else fields
