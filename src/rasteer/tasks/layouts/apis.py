"""Logged requests and responses: OpenAI's, Anthropic's and Gemini's, bare or in a batch or a proxy's log."""

import re
from collections.abc import Mapping

from rasteer.errors import InputError
from rasteer.tasks.fields import CONTEXT_FIELDS, Fields, Keys, has, has_prompt, without
from rasteer.tasks.notes import IgnoredRowError, SkippedRowError
from rasteer.tasks.replies import is_dump, logged_reply
from rasteer.tasks.turns import is_turn
from rasteer.tasks.values import decoded, listed, turns_in_cell

NO_MODEL_CALL = "with no call of a model, or without its messages"
NO_INPUT = (
    "whose logged input is no chat or plain text (a part of it can be named: --column prompt=input.NAME)"
)

_WRAPPERS = (
    *("request", "request_body", "proxy_server_request", "body", "params"),
    *("input", "inputs", "kwargs", "prompt", "messages"),
)
_CHATS = ("messages", "contents", "input", "input_items", "input_messages")
_RESPONSES = ("response", "response_body", "output", "outputs", "output_text", "result", "reply")
# With one of these beside it, text under `input` was a user's turn.
_SIGNS_OF_A_LOG = ("model", "instructions", "trace_id", "session_id", "html_path", "bookmarked")
_KEPT_BY_SERVER = (
    *("previous_response_id", "response.previous_response_id", "cached_content", "config.cached_content"),
    *("stored_prompt", "response.prompt.id"),
)
_TOOL_PATHS = (
    *("available_tools", "config.tools", "tool_config.tools", "proxy_server_request.tools", "response.tools"),
    *("output.tools", "model_parameters.tools", "extra.invocation_params.tools", "metadata.tools"),
    "tool_definitions",
)
# LiteLLM's `call_type` and LangSmith's `run_type`, where a model wrote text.
_MODEL_CALL = re.compile("completion|responses|messages|generate_content|llm|chain")
_FAILURE = re.compile(r"[45]\d\d|fail|error|cancel|abort|time.?out|pending", re.IGNORECASE)
_FLATTENED_CHAT = re.compile(r"(system|developer|user|human): ", re.IGNORECASE)


def request(fields: Fields) -> Fields:
    """A request, however deeply a log has wrapped it, and the response beside it."""
    keys = Keys(fields)
    if not _MODEL_CALL.search(str(keys.get("call_type", "run_type") or "llm")):
        raise IgnoredRowError(NO_MODEL_CALL)
    response = fields if _is_response(keys) else keys.get(*_RESPONSES)
    if has_prompt(fields) and not any(_is_object(fields.get(name)) for name in ("prompt", "messages")):
        is_logged = keys.get("is_request", "call_type", "error_str") or logged_reply(response) is not None
        fields = fields | {"is_request": bool(is_logged)}
    elif (sent := find_request(keys)) is not None:
        fields = without(fields, "prompt", "messages") | sent
        # LangGraph returns the whole conversation.
        if isinstance(conversation := Keys(response).get("messages"), list):
            fields, response = fields | {"messages": conversation, "is_request": False, "is_log": True}, None
    else:
        _skip_lone_response(keys)
        return fields
    if _leans_on_server(Keys(fields)):
        raise SkippedRowError("whose request refers to turns or a prompt that only its server kept")
    if fields.get("is_request") and _has_failed(keys):
        response = {"error": True}
    has_place = response is not None or keys.is_given(*_RESPONSES, "error")
    return _with_logged_tools(fields) | ({"response": response} if has_place else {})


def _skip_lone_response(keys: Keys) -> None:
    if "custom_id" in keys and keys.is_given("response", "result"):
        raise SkippedRowError("with a batch's response but not its request (put both files in one)")
    if _is_response(keys):
        raise InputError("this is a response without its request. Log both in one row.")
    if keys.is_given("input", "inputs") and keys.is_given(*_SIGNS_OF_A_LOG) and keys.is_given(*_RESPONSES):
        raise SkippedRowError(NO_INPUT)


def _leans_on_server(keys: Keys) -> bool:
    is_continued = "conv_" in str(keys.at("response.conversation", "conversation")) and keys.get("is_request")
    return bool(is_continued) or keys.at(*_KEPT_BY_SERVER) is not None


def _is_response(keys: Keys) -> bool:
    """A multiple-choice question has `choices` too."""
    choices = listed(decoded(keys.get("choices", "candidates")))
    has_choices = any(Keys(choice).is_given("message", "finish_reason") for choice in choices)
    return has_choices or keys.get("object") == "response"


def _is_object(value: object) -> bool:
    """LiteLLM leaves `messages` as an empty object, which a table holds as text."""
    return isinstance(value, Mapping) or value == "{}"


def _has_failed(call: Keys) -> bool:
    status = call.at("status_code", "response.status_code", "status", "level")
    return bool(call.get("error", "error_str") or _FAILURE.match(str(status)))


def find_request(keys: Keys, wrapper: str = "") -> Fields | None:
    """The prompt in `keys` or under one of its wrappers, with the tools and instructions on the way to it."""
    context = {name: value for name in CONTEXT_FIELDS if (value := keys.get(name)) is not None}
    for name in _WRAPPERS:
        inner = Keys(keys.get(name))
        if inner.mapping and not is_turn(inner.mapping) and (sent := find_request(inner, name)) is not None:
            return context | sent
    context |= {"stored_prompt": name} if (name := keys.at("prompt.id")) else {}
    chat = keys.get(*_CHATS)
    turns = decoded(turns_in_cell(chat, "input"))
    if isinstance(turns, Mapping) and is_turn(turns):
        turns = [turns]
    if isinstance(turns, list) and turns and isinstance(turns[0], Mapping | list):
        # Gemini's tuning files end with the reply, where a request has its response beside it.
        return context | {"messages": turns, "is_request": bool(wrapper) or keys.is_given(*_RESPONSES)}
    if isinstance(chat, str) and (wrapper or "contents" in keys or keys.is_given(*_SIGNS_OF_A_LOG)):
        # A tracer logs a function's arguments, or a whole chat as one text, where it does not know the API.
        if not isinstance(turns, str) or is_dump(chat) or _FLATTENED_CHAT.match(chat):
            return None
        return context | {"messages": [{"role": "user", "content": turns}], "is_request": True}
    if isinstance(chat, str):
        return {"prompt": chat, "stored_prompt": context.get("stored_prompt")}
    is_completion = wrapper and isinstance(keys.get("prompt"), str | list)
    return context | {"prompt": keys.get("prompt"), "is_request": True} if is_completion else None


def _with_logged_tools(fields: Fields) -> Fields:
    if has(fields, "tools") or not has(fields, "messages"):
        return fields
    keys = Keys(fields)
    for tools in (decoded(keys.at(path)) for path in _TOOL_PATHS):
        if isinstance(tools, list) and tools and all(Keys(tool).mapping for tool in tools):
            return fields | {"tools": tools}
    return fields


def page(keys: Keys) -> list[object] | None:
    """A page of an API's list, or a Langfuse session."""
    items = keys.get("data", "traces")
    return items if isinstance(items, list) and all(isinstance(item, Mapping) for item in items) else None
