"""Logged requests and responses: OpenAI's, Anthropic's and Gemini's, bare or in a batch or a trace."""

from collections.abc import Mapping

from rasteer.tasks.chat import is_response, logged_reply
from rasteer.tasks.fields import CONTEXT_FIELDS, Fields, Keys, has, has_prompt, without
from rasteer.tasks.notes import SkippedRowError, UnusableRowError
from rasteer.tasks.turns import is_turn
from rasteer.tasks.values import decoded, turns_in_cell

_WRAPPERS = ("request", "request_body", "body", "params", "input", "inputs", "kwargs", "prompt", "messages")
_CHATS = ("messages", "contents", "input", "input_items", "input_messages")
_RESPONSES = ("response", "response_body", "output", "outputs", "output_text", "result", "reply")
# With one of these beside it, text under `input` was a user's turn.
_SIGNS_OF_A_LOG = ("model", "instructions", "trace_id", "session_id", "html_path", "bookmarked")
_KEPT_BY_SERVER = (
    *("previous_response_id", "response.previous_response_id"),
    *("cached_content", "config.cached_content"),
)
_TOOL_PATHS = (
    *("available_tools", "tool_definitions", "config.tools", "response.tools", "metadata.tools"),
    *("model_parameters.tools", "extra.invocation_params.tools"),
)
_NOT_MODEL_CALLS = (
    *("SPAN", "EVENT", "AGENT", "TOOL", "CHAIN"),
    *("RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL"),
)


def request(fields: Fields) -> Fields:
    """A request, however deeply a log has wrapped it, and the response beside it."""
    keys = Keys(fields)
    response = fields if is_response(keys) else keys.get(*_RESPONSES)
    logged = logged_reply(response)
    is_wrapped = any(isinstance(fields.get(name), Mapping) for name in ("prompt", "messages"))
    if has_prompt(fields) and not is_wrapped:
        reply = {"response": response} if logged is None else {"response": logged, "is_request": True}
        return _self_contained(fields | reply)
    sent = _sent(keys, "")
    if sent is None:
        if "custom_id" in keys and keys.is_given("response", "result"):
            raise SkippedRowError("with a batch's response but not its request (put both files in one)")
        return fields
    fields = without(_self_contained(fields), "prompt", "messages") | sent | {"response": logged or response}
    # LangGraph returns the whole conversation.
    if isinstance(conversation := Keys(response).get("messages"), list):
        fields |= {"messages": conversation, "response": None, "is_request": False, "is_log": True}
    return _self_contained(fields)


def _sent(keys: Keys, wrapper: str) -> Fields | None:
    """The prompt in `keys` or under one of its wrappers, with the tools and instructions on the way to it."""
    context = {name: value for name in CONTEXT_FIELDS if (value := keys.get(name)) is not None}
    for name in _WRAPPERS:
        inner = Keys(keys.get(name))
        if inner.mapping and not is_turn(inner.mapping) and (sent := _sent(inner, name)) is not None:
            return context | sent
    chat = keys.get(*_CHATS)
    turns = decoded(turns_in_cell(chat, "input"))
    if isinstance(turns, Mapping) and is_turn(turns):
        turns = [turns]
    if isinstance(turns, list) and turns and isinstance(turns[0], Mapping | list):
        # Gemini's tuning files end with the reply, where a request has its response beside it.
        return context | {"messages": turns, "is_request": bool(wrapper) or keys.is_given(*_RESPONSES)}
    if isinstance(chat, str) and (wrapper or "contents" in keys or keys.is_given(*_SIGNS_OF_A_LOG)):
        text = turns if isinstance(turns, str) else chat
        return context | {"messages": [{"role": "user", "content": text}], "is_request": True}
    if isinstance(chat, str):
        return {"prompt": chat}
    is_completion = wrapper and "prompt" in keys
    return context | {"prompt": keys.get("prompt"), "is_request": True} if is_completion else None


def _self_contained(fields: Fields) -> Fields:
    prompt = fields.get("prompt")
    has_stored_prompt = isinstance(prompt, Mapping) and "id" in prompt and "messages" not in prompt
    if Keys(fields).at(*_KEPT_BY_SERVER) is not None or has_stored_prompt:
        raise UnusableRowError(
            "the request refers to turns or a prompt that only its server kept. Log them in full."
        )
    return fields


def tools_elsewhere(fields: Fields) -> Fields:
    if has(fields, "tools") or not has(fields, "messages"):
        return fields
    turns = fields["messages"]
    # Langfuse's callback for LangChain appends each definition to the chat, as if it were a tool's result.
    if isinstance(turns, list) and _defined_tool(turns[-1]):
        tools = list(filter(None, map(_defined_tool, turns)))
        return fields | {"messages": [turn for turn in turns if not _defined_tool(turn)], "tools": tools}
    tools = decoded(Keys(fields).at(*_TOOL_PATHS))
    is_defined = isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools)
    return fields | {"tools": tools} if is_defined else fields


def _defined_tool(turn: object) -> object:
    if not isinstance(turn, Mapping) or turn.get("role") != "tool" or "tool_call_id" in turn:
        return None
    keys = Keys(turn.get("content"))
    is_tool = keys.at("function.name") or ("name" in keys and keys.get("parameters", "input_schema"))
    return keys.mapping if is_tool else None


def langfuse(fields: Fields) -> Fields:
    keys = Keys(fields)
    if keys.get("type") in _NOT_MODEL_CALLS and keys.is_given("trace_id", "start_time", "input"):
        raise SkippedRowError("that record no call of a model")
    if keys.get("type") == "GENERATION" and keys.get("level") == "ERROR":
        fields = fields | {"output": {"error": True}}
    if keys.get("type") == "GENERATION":
        fields = {"model": ""} | fields
    scores = decoded(keys.get("scores"))
    if isinstance(scores, list) and all("name" in Keys(score) for score in scores):
        # Under their own names, scores are read as any other column of ratings is.
        named = {str(Keys(score).get("name")).lower(): Keys(score).get("value") for score in scores}
        thumbs = {name: value for name, value in named.items() if "feedback" in name or "thumb" in name}
        if thumbs:
            return without(fields, "scores") | {"feedback": min(thumbs.values(), key=str)}
    return fields


def listed_records(keys: Keys) -> list[object] | None:
    """A page of an API's list, or a Langfuse session or trace with what it holds."""
    page = keys.get("data", "traces")
    if isinstance(page, list) and all(isinstance(item, Mapping) for item in page):
        return page
    observations = keys.at("observations", "trace.observations")
    if not isinstance(observations, list):
        return None
    trace = Keys(keys.get("trace") or keys.mapping)
    scores = keys.get("scores") or trace.get("scores")
    shared = {"session_id": trace.get("session_id", "id"), "scores": scores}
    calls = [{**shared, **item} for item in observations if Keys(item).get("type") == "GENERATION"]
    return [*calls] or ([trace.mapping] if "trace" in keys else None)
