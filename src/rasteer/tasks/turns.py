"""Turns and tool calls as any API or library logs them, put into the one form that chat templates take."""

import html
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from rasteer.errors import InputError
from rasteer.tasks.fields import Keys, field_name
from rasteer.tasks.notes import UnusableRowError
from rasteer.tasks.rows import Message
from rasteer.tasks.values import as_data, as_text, as_thumb, brief, is_blank, listed, unpack

ROLES = (
    {role: role for role in ("system", "developer", "user", "assistant", "tool")}
    | {"human": "user"}
    | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model", "function_call"), "assistant")
    | dict.fromkeys(("function", "observation", "function_response"), "tool")
)
CUT_SHORT = ("length", "max_tokens", "content_filter", "safety", "recitation", "incomplete", "error")

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THOUGHT_PARTS = ("thinking", "redacted_thinking", "reasoning")
_CALL_PARTS = ("tool_use", "tool_call", "function_call")
_RESULT_PARTS = ("tool_result", "tool_call_response", "function_call_output")
_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")
# Keys that are read here, or that only keep a log's books. Any other is passed on to the template.
_NOT_FOR_TEMPLATES = (
    *("from", "value", "content", "contents", "parts", "content_parts", "refusal", "weight", "type"),
    *("tool_calls", "tool_call_id", "function_call", "invalid_tool_calls", "additional_kwargs", "artifact"),
    *("id", "parent_id", "children_ids", "timestamp", "created_at", "index", "status", "done", "example"),
    *("model", "models", "model_name", "model_idx", "metadata", "response_metadata", "usage_metadata"),
    *("usage", "annotation", "annotations", "rating", "feedback", "feedback_id", "finish_reason"),
    *("stop_reason", "stop_sequence", "user_context", "last_sentence", "follow_ups", "status_history"),
)
_WEBUI_BLOCK = re.compile(r'<details type="(\w+)"([^<>]*)>((?:(?!<details ).)*?)</details>\s*', re.DOTALL)


@dataclass(frozen=True)
class Turn:
    """A message, and what its log says about it.

    A `problem` is raised only if the turn is used, since traffic drops its replies, broken or not.
    """

    message: Message
    weight: object = None
    mark: object = None
    is_cut_short: bool = False
    problem: InputError | None = None

    @property
    def is_reply(self) -> bool:
        return self.message["role"] == "assistant"

    @property
    def rating(self) -> bool | None:
        """`mark` as a thumbs up or down. Chat programs write those as 1 and -1, and 0 for neither."""
        return None if self.mark is None or str(self.mark) in ("0", "0.0") else as_thumb(self.mark)

    def checked(self) -> Message:
        if self.problem:
            raise self.problem
        return self.message


def read_turns(value: object, name: str = "messages") -> list[Turn]:
    items = unpack(value, name)
    if not isinstance(items, list | tuple):
        raise InputError(f"{name} must be a list of turns, each with a role and content.")
    # BFCL and LangChain put the chat inside a second list.
    if len(items) == 1 and isinstance(items[0], list | tuple) and not _is_pair(items[0]):
        items = items[0]
    turns: list[Turn] = []
    for item in items:
        added = [item] if isinstance(item, Turn) else _read_item(item)
        # The Responses API lists each call apart from the reply that makes it.
        if turns and turns[-1].is_reply and isinstance(item, Mapping) and item.get("type") == "function_call":
            added = [merged([turns.pop(), *added])]
        turns += added
    return turns


def merged(replies: list[Turn]) -> Turn:
    """Several pieces of one reply, as one turn."""
    messages = [turn.message for turn in replies]
    message = messages[0] | {"content": "\n".join(filter(None, (piece["content"] for piece in messages)))}
    if calls := [call for piece in messages for call in piece.get("tool_calls", ())]:
        message["tool_calls"] = calls
    problem = next((turn.problem for turn in replies if turn.problem), None)
    return replace(replies[0], message=message, is_cut_short=replies[-1].is_cut_short, problem=problem)


def is_turn(value: object) -> bool:
    keys = Keys(value)
    kind = keys.get("type")
    is_item = kind in (*ROLES, "constructor", "reasoning", *_RESULT_PARTS) or "call_id" in keys
    return is_item or "role" in keys or "parts" in keys or ("from" in keys and "value" in keys)


def _is_pair(item: object) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and item[0] in tuple(ROLES)


def _read_item(item: object) -> list[Turn]:
    # Nearly every turn of a long log is this plain, and needs none of the search below.
    plain = item if isinstance(item, dict) and len(item) == 2 else {}
    if plain.get("role") in ("system", "user") and isinstance(plain.get("content"), str):
        return [Turn({"role": plain["role"], "content": as_text(plain["content"], "turn's content")})]
    keys = _unwrapped(item)
    role, kind = keys.get("role", "from"), keys.get("type")
    if role is None and kind in _THOUGHT_PARTS:
        return []
    if role is None and kind in (*_CALL_PARTS, *_RESULT_PARTS):
        role, keys = "assistant" if kind in _CALL_PARTS else "tool", Keys({"content": [item]})
    elif role is None and str(kind).endswith(("_call", "_call_output", "item_reference")):
        problem = f"the chat holds a {brief(kind)} item, which only its own server can read."
        return [Turn({"role": "assistant", "content": ""}, problem=UnusableRowError(problem))]
    elif role is None:
        role = kind if kind in tuple(ROLES) else "user" if "parts" in keys else None
    if not isinstance(role, str) or not role.strip():
        raise InputError(f'a turn must look like {{"role": "user", "content": ...}}, not {brief(item)}.')
    role = field_name(role)
    if role == "function_call":
        keys = Keys({"content": "", "tool_calls": keys.get("content", "value")})
    return _with_marks(ROLES.get(role, role), keys)


def _unwrapped(item: object) -> Keys:
    """LangChain has pairs, `dumps` and `messages_to_dict`; OpenInference puts each turn under `message`."""
    if isinstance(item, list | tuple) and _is_pair(item):
        return Keys({"role": item[0], "content": item[1]})
    keys = Keys(item)
    if "role" in keys:
        return keys
    if isinstance(arguments := keys.get("kwargs"), Mapping) and isinstance(path := keys.get("id"), list):
        return Keys({**arguments, "type": str(path[-1]).lower().partition("message")[0]})
    inner = keys.get("data", "message")
    return Keys({**inner, "type": keys.get("type")}) if isinstance(inner, Mapping) else keys


def _with_marks(role: str, keys: Keys) -> list[Turn]:
    try:
        messages, problem = _messages(role, keys), None
    except InputError as error:
        messages, problem = [{"role": role, "content": ""}], error
    if role != "assistant":
        return [Turn(message, problem=problem) for message in messages]
    ending = keys.get("finish_reason", "stop_reason", "status") or keys.at("response_metadata.finish_reason")
    is_cut_short = str(ending).lower() in CUT_SHORT or keys.get("done") is False
    mark = keys.at("annotation.rating", "feedback.rating", "rating", "feedback")
    *earlier, last = messages
    weight = keys.get("weight")
    return [*(Turn(message, weight) for message in earlier), Turn(last, weight, mark, is_cut_short, problem)]


def _messages(role: str, keys: Keys) -> list[Message]:
    """One turn, after any tool results that it holds."""
    content = keys.get("content", "value", "parts", "contents", "content_parts", "refusal")
    listed_calls = keys.get("tool_calls", "function_call")
    listed_calls = listed_calls or keys.at("additional_kwargs.tool_calls", "additional_kwargs.function_call")
    if "invalid_tool_calls" in keys:
        raise UnusableRowError("a turn holds invalid_tool_calls, whose arguments are not JSON.")
    if content is None and listed_calls is None and not keys.is_given("content", "value", "parts"):
        raise InputError(f"the {brief(role)} turn has no content.")
    extras = {name: as_data(value, "turn") for name, value in keys.others(_NOT_FOR_TEMPLATES)}
    if "tool_call_id" in keys:
        extras["tool_call_id"] = as_text(keys.get("tool_call_id"), "tool_call_id")
    if role == "tool" and not _holds_results(content):
        return [extras | {"role": role, "content": _result_text(content)}]
    text, calls, results = _read_parts(content)
    # LangChain repeats Anthropic's tool_use blocks under tool_calls.
    if listed_calls:
        calls = [
            _call(Keys(call.get("tool_call", call))) for call in read_objects(listed_calls, "tool_calls")
        ]
    message = extras | {"role": role, "content": text} | ({"tool_calls": calls} if calls else {})
    if results and not text and not calls:
        return results
    if role == "assistant" and not calls and '<details type="' in text:
        return list(_without_webui_blocks(text))
    return [*results, message]


def _read_parts(content: object) -> tuple[str, list[Message], list[Message]]:
    """The text, the calls and the tool results in a turn's content."""
    if not isinstance(content, list | tuple):
        return "" if is_blank(content) else as_text(content, "turn's content"), [], []
    texts, calls, results = [], [], []
    for part in content:
        kind, keys = _part(part)
        if kind in _TEXT_PARTS:
            texts.append(_part_text(keys, part))
        elif kind in _CALL_PARTS:
            calls.append(_call(keys))
        elif kind in _RESULT_PARTS:
            results.append(_result(keys))
        elif kind not in _THOUGHT_PARTS:
            raise UnusableRowError(f"a turn has a part of type {brief(kind)}; only text parts can be used.")
    # Servers put a line break between parts. Citations, however, cut a text in the middle of its lines.
    is_cited = any("citations" in Keys(part) for part in content if isinstance(part, Mapping))
    return ("" if is_cited else "\n").join(texts), calls, results


def _part(part: object) -> tuple[object, Keys]:
    """A part's type and fields. Gemini and Bedrock give the type as the name of the part's one key."""
    if not isinstance(part, Mapping):
        return "text", Keys({"text": as_text(part, "turn's content")})
    keys = Keys(part.get("message_content", part))
    if "type" in keys:
        return keys.get("type"), keys
    if call := keys.get("function_call", "tool_use"):
        return "tool_call", Keys(call)
    if result := keys.get("function_response", "tool_result"):
        return "tool_result", Keys(result)
    if keys.get("thought") or ("thought_signature" in keys and "text" not in keys):
        return "thinking", keys
    is_text = keys.is_given("text", "value", "refusal", "content")
    return "text" if is_text else next((name for name, _ in keys.others(())), "text"), keys


def _part_text(keys: Keys, part: object) -> str:
    if not keys.is_given("text", "value", "refusal", "content"):
        raise InputError(f'a text part must look like {{"type": "text", "text": ...}}, not {brief(part)}.')
    text = keys.get("text", "value", "refusal", "content")
    return "" if text is None else as_text(text, "turn's content")


def _holds_results(content: object) -> bool:
    parts = content if isinstance(content, list | tuple) else ()
    return any(_part(part)[0] in _RESULT_PARTS for part in parts if isinstance(part, Mapping))


def _result(keys: Keys) -> Message:
    call_id = keys.get("tool_use_id", "call_id", "tool_call_id", "id")
    names = {"tool_call_id": call_id, "name": keys.get("name")}
    content = _result_text(keys.get("content", "output", "response", "result"))
    return {"role": "tool", "content": content} | {k: as_text(v, k) for k, v in names.items() if v}


def _result_text(content: object) -> str:
    """A tool may return text, parts, or data, which a model is shown as JSON."""
    parts = content if isinstance(content, list | tuple) else []
    is_parts = parts and all(
        isinstance(part, Mapping)
        and (set(part) == {"text"} or str(part.get("type")).removeprefix("input_") in ("text", "image"))
        for part in parts
    )
    if isinstance(content, Mapping | list | tuple) and content and not is_parts:
        return json.dumps(as_data(content, "tool's result"), ensure_ascii=False)
    return _read_parts(content)[0]


def is_call(value: object) -> bool:
    function = Keys(Keys(value).get("function") or value)
    return "name" in function and function.is_given(*_ARGUMENT_KEYS)


def _call(keys: Keys) -> Message:
    function = Keys(keys.get("function")) if "function" in keys else keys
    name = function.get("name")
    if not isinstance(name, str):
        raise InputError(f"a tool call has no function name: {brief(keys.mapping)}.")
    unread = dict(function.others(("name", "id", "call_id", "tool_use_id", "type", "index", "status")))
    if unread and not function.is_given(*_ARGUMENT_KEYS):
        raise InputError(
            f"the call of {brief(name)} has {brief(list(unread))}, but no field named arguments."
        )
    call_id = keys.get("call_id", "tool_use_id", "id")
    arguments = _arguments(function.get(*_ARGUMENT_KEYS) or {}, f"the arguments field of {brief(name)}")
    call = {"type": "function", "function": {"name": as_text(name, "name"), "arguments": arguments}}
    return call if call_id is None else {"id": as_text(call_id, "call's id")} | call


def _arguments(logged: object, name: str) -> Message:
    # OpenAI logs the arguments as a JSON string, and a program that logs that string quotes it again.
    try:
        arguments = as_data(unpack(unpack(logged, name) or {}, name), "tool call")
    except InputError as error:
        raise UnusableRowError(str(error)) from error
    if not isinstance(arguments, dict):
        raise UnusableRowError(f"{name} must be a JSON object, not {brief(arguments)}.")
    return arguments


def read_objects(value: object, name: str) -> list[Message]:
    objects = [as_data(unpack(item, name), name) for item in listed(unpack(value, name))]
    if not all(isinstance(item, dict) for item in objects):
        raise InputError(f"{name} must be a list of JSON objects, not {brief(value)}.")
    return objects


def _without_webui_blocks(content: str) -> Iterator[Message]:
    """Open WebUI writes thoughts, calls and their results into the reply, as HTML."""
    text, end = "", 0
    for block in _WEBUI_BLOCK.finditer(content):
        text, end = text + content[end : block.start()], block.end()
        if block[1] == "tool_calls":
            yield from _webui_call(text.strip(), block[2], block[3])
            text = ""
        elif block[1] == "code_interpreter":
            raise UnusableRowError("a reply holds a run of Open WebUI's code interpreter.")
        elif block[1] != "reasoning":
            text += block[0]
    yield {"role": "assistant", "content": (text + content[end:]).strip()}


def _webui_call(text: str, tag: str, body: str) -> Iterator[Message]:
    attributes = {name: html.unescape(value) for name, value in re.findall(r'(\w+)="([^"<>]*)"', tag)}
    result = attributes.get("result") or html.unescape(body.rpartition("</summary>")[2].strip())
    yield {"role": "assistant", "content": text, "tool_calls": [_call(Keys(attributes))]}
    content = unpack(result, "a result") if result.startswith('"') else result
    yield _result(Keys({"id": attributes.get("id"), "content": content}))
