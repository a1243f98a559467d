"""Turns and tool calls as any API or library logs them, put into the one form that chat templates take."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from rasteer.errors import InputError
from rasteer.tasks.fields import Keys, field_name
from rasteer.tasks.notes import MASKED, SkippedRowError
from rasteer.tasks.rows import Message
from rasteer.tasks.values import as_data, as_text, as_thumb, brief, is_blank, listed, unpack

ROLES = (
    {role: role for role in ("system", "developer", "user", "assistant", "tool")}
    | {"human": "user"}
    | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model", "function_call"), "assistant")
    | dict.fromkeys(("function", "observation", "function_response"), "tool")
)
UNFINISHED = "whose reply was cut short, or is not known to have finished"
STOP_REASONS = ("finish_reason", "stop_reason", "done_reason")

# Each provider's words for a reply that the model itself ended, without case or punctuation. 1 is Vertex's.
_FINISHED = re.compile(
    r"(finishreason)?stop|1|stopsequence|endturn|eos(token)?|tool(calls?|use)|functioncall"
    r"|completed?|done|success|succeeded|finished(successfully)?"
)
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_TEXT_KEYS = ("text", "value", "refusal", "content")
_CALL_PARTS = ("tool_use", "tool_call", "tool-call", "function_call")
_RESULT_PARTS = ("tool_result", "tool-result", "tool_call_response", "function_call_output")
_THOUGHT = re.compile("thinking|reasoning", re.IGNORECASE)
_ARGUMENT_KEYS = ("arguments", "args", "input", "parameters")
_CALL_IDS = ("call_id", "tool_use_id", "tool_call_id", "id")
_MEDIA_KEYS = ("images", "image", "image_url", "audio", "video", "attachments", "experimental_attachments")
# Keys that are read here, or that only keep a log's books. Any other is passed on to the template.
_NOT_FOR_TEMPLATES = (
    *("from", "value", "content", "contents", "parts", "content_parts", "refusal", "weight", "type"),
    *("tool_calls", "tool_call_id", "function_call", "invalid_tool_calls", "additional_kwargs", "artifact"),
    *("id", "parent_id", "children_ids", "timestamp", "created_at", "index", "status", "done", "example"),
    *("model", "models", "model_name", "model_idx", "metadata", "response_metadata", "usage_metadata"),
    *("usage", "annotation", "annotations", "rating", "feedback", "feedback_id", *STOP_REASONS),
    *("stop_sequence", "user_context", "last_sentence", "follow_ups", "status_history", "source", "function"),
    *("phase", "provider_specific_fields", "provider_options", "cache_control", "tool_call_chunks"),
)
# What LiteLLM, OpenInference, Langfuse, Inspect, Logfire and Open WebUI put in place of what they left out.
_LOGGERS_MARK = re.compile(
    r"redacted-by-litellm|REDACTED_BY_LITEL|litellm_truncated|truncated by litellm|__REDACTED__"
    r"|@@@langfuseMedia:|<truncated due to size|<fully masked due to|attachment://[0-9a-f]{32}"
    r'|\[Scrubbed due to |<details type="(?:tool_calls|code_interpreter)"'
)
_WEBUI_THOUGHT = re.compile(r'\A\s*<details type="reasoning".*?</details>\s*', re.DOTALL)
_MAYBE_MARKED = re.compile(f"{_LOGGERS_MARK.pattern}|<details ")


@dataclass(frozen=True)
class Turn:
    """A message, and what its log says about it.

    A `problem` is raised only if the turn is used, since traffic drops its replies, broken or not.
    A turn with a `flaw` may stand in a prompt, but is never learnt. One that `is_raw` came from no chat.
    """

    message: Message
    weight: object = None
    mark: object = None
    flaw: str = ""
    problem: InputError | None = None
    is_raw: bool = False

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


def is_unfinished(keys: Keys) -> bool:
    """Whether a turn, or an object around it, says how the reply ended, and that is not a known good end."""
    ending = keys.get(*STOP_REASONS, "status")
    if ending is None and (details := keys.get("response_metadata", "generation_info")):
        ending = Keys(details).get(*STOP_REASONS, "status")
    return keys.get("done") is False if ending is None else is_bad_ending(ending)


def is_bad_ending(reason: object) -> bool:
    return reason is not None and not _FINISHED.fullmatch(re.sub(r"[\W_]", "", str(reason).lower()))


def refuse_loggers_marks(text: str) -> str:
    if _LOGGERS_MARK.search(text):
        raise SkippedRowError(MASKED)
    return text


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
        if turns and turns[-1].is_reply and isinstance(item, dict) and item.get("type") == "function_call":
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
    return replace(replies[0], message=message, flaw=max(turn.flaw for turn in replies), problem=problem)


def is_turn(value: object) -> bool:
    keys = Keys(value)
    is_item = _role_of_class(keys.get("type")) or keys.get("type") in ("constructor", "reasoning")
    return bool(is_item or keys.get("role", "parts", "call_id") or ("from" in keys and "value" in keys))


def _role_of_class(name: object) -> str | None:
    """LangChain names a turn's role `ai`, or by a class such as `AIMessageChunk`."""
    role = str(name).lower().partition("message")[0]
    return role if role in ROLES else None


def _is_pair(item: object) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and item[0] in tuple(ROLES)


def _read_item(item: object) -> list[Turn]:
    # Nearly every turn of a long log is this plain, and needs none of the search below.
    plain = item if isinstance(item, dict) and len(item) == 2 else {}
    role, text = plain.get("role"), plain.get("content")
    if role in ("system", "user", "assistant") and isinstance(text, str) and not _MAYBE_MARKED.search(text):
        return [Turn({"role": role, "content": as_text(text, "turn's content")})]
    keys = _unwrapped(item)
    role, kind = keys.get("role", "from"), keys.get("type")
    if role is None and _THOUGHT.search(str(kind)):
        return []
    if role is None and kind in (*_CALL_PARTS, *_RESULT_PARTS):
        role = "assistant" if kind in _CALL_PARTS else "tool"
        keys = Keys({"content": [item], "status": keys.get("status")})
    elif role is None and str(kind).endswith(("_call", "_call_output", "item_reference")):
        problem = InputError(f"the chat holds a {brief(kind)} item, which only its own server can read.")
        return [Turn({"role": "assistant", "content": ""}, problem=problem)]
    elif role is None:
        role = _role_of_class(kind) or ("user" if "parts" in keys else None)
    if not isinstance(role, str) or not role.strip():
        raise InputError(f'a turn must look like {{"role": "user", "content": ...}}, not {brief(item)}.')
    if (role := field_name(role)) == "function_call":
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
        return Keys({**arguments, "type": path[-1]})
    inner = keys.get("data", "message")
    return Keys({**inner, "type": keys.get("type")}) if isinstance(inner, Mapping) else keys


def _with_marks(role: str, keys: Keys) -> list[Turn]:
    try:
        messages, problem = _messages(role, keys), None
        refuse_loggers_marks(str(messages))
    except InputError as error:
        messages, problem = [{"role": role, "content": ""}], error
    if role != "assistant":
        return [Turn(message, problem=problem) for message in messages]
    mark = keys.at("annotation.rating", "feedback.rating", "rating", "feedback")
    flaw = UNFINISHED if is_unfinished(keys) else ""
    return [Turn(message, keys.get("weight"), mark, flaw, problem) for message in messages]


def _messages(role: str, keys: Keys) -> list[Message]:
    """One turn, after any tool results that it holds."""
    content = keys.get("content", "value", "parts", "contents", "content_parts", "refusal")
    listed_calls = keys.get("tool_calls", "function_call")
    listed_calls = listed_calls or keys.at("additional_kwargs.tool_calls", "additional_kwargs.function_call")
    if keys.get("invalid_tool_calls", *_MEDIA_KEYS):
        raise InputError("a turn holds an image, a file or an invalid call; only text parts can be used.")
    if content is None and listed_calls is None and not keys.is_given("content", "value", "parts"):
        raise InputError(f"the {brief(role)} turn has no content.")
    others = keys.others(_NOT_FOR_TEMPLATES)
    extras = {name: as_data(value, "turn") for name, value in others if "." not in name}
    if "tool_call_id" in keys and role != "user":
        extras["tool_call_id"] = as_text(keys.get("tool_call_id"), "tool_call_id")
    if role == "tool" and not _holds_results(content):
        return [extras | {"role": role, "content": _result_text(content)}]
    texts, calls, results = _read_parts(content)
    # Servers put a line break between parts. Gemini and citations, however, cut a reply within its lines.
    is_cut = len(texts) > 1 and ("parts" in keys or any("citations" in Keys(part) for part in content))
    text = ("" if is_cut and role == "assistant" else "\n").join(texts)
    # LangChain repeats Anthropic's tool_use blocks under tool_calls.
    if listed_calls:
        objects = read_objects(listed_calls, "tool_calls")
        calls = [_call(Keys(call.get("tool_call", call))) for call in objects]
    if results and not text and not calls:
        return results
    message = extras | {"role": role, "content": _WEBUI_THOUGHT.sub("", text)}
    return [*results, message | ({"tool_calls": calls} if calls else {})]


def _read_parts(content: object) -> tuple[list[str], list[Message], list[Message]]:
    """The texts, the calls and the tool results in a turn's content."""
    if not isinstance(content, list | tuple):
        return [] if is_blank(content) else [as_text(content, "turn's content")], [], []
    texts, calls, results = [], [], []
    for kind, keys in map(_part, content):
        if kind in _TEXT_PARTS and not keys.is_given(*_TEXT_KEYS):
            raise InputError(f'a text part must have the key "text", not {brief(keys.mapping)}.')
        if kind in _TEXT_PARTS:
            texts += [as_text(text, "turn's content")] if (text := keys.get(*_TEXT_KEYS)) is not None else []
        elif kind in _CALL_PARTS:
            calls.append(_call(keys))
        elif kind in _RESULT_PARTS:
            results.append(_result(keys))
        elif not _THOUGHT.search(str(kind)):
            raise InputError(f"a turn has a part of type {brief(kind)}; only text parts can be used.")
    return texts, calls, results


def _part(part: object) -> tuple[object, Keys]:
    """A part's type and fields. Gemini and Bedrock give the type as the name of the one key with a value."""
    keys = Keys(part.get("message_content", part) if isinstance(part, Mapping) else {"text": part})
    if "type" in keys:
        return keys.get("type"), keys
    if call := keys.get("function_call", "tool_use"):
        return "tool_call", Keys(call)
    if result := keys.get("function_response", "tool_result"):
        return "tool_result", Keys(result)
    if keys.get("thought"):
        return "thinking", keys
    others = keys.others((*_TEXT_KEYS, "thought", "thought_signature", "cache_point"))
    if others and keys.get(*_TEXT_KEYS) is None:
        return others[0][0], keys
    return "text", Keys({"text": keys.get(*_TEXT_KEYS)})


def _holds_results(content: object) -> bool:
    return any(_part(part)[0] in _RESULT_PARTS for part in listed(content) if isinstance(part, Mapping))


def _result(keys: Keys) -> Message:
    names = {"tool_call_id": keys.get(*_CALL_IDS), "name": keys.get("name", "tool_name")}
    result = keys.get("content", "output", "response", "result")
    # Vercel's AI SDK wraps a result with its type.
    content = _result_text(result["value"] if Keys(result).at("type") and "value" in Keys(result) else result)
    return {"role": "tool", "content": content} | {k: str(v) for k, v in names.items() if v}


def _result_text(content: object) -> str:
    """A tool may return text, parts, or data, which a model is shown as JSON."""
    parts = content if isinstance(content, list | tuple) else []
    is_parts = parts and all(
        isinstance(part, Mapping)
        and (set(part) == {"text"} or re.fullmatch("(input_)?(text|image.*)", str(part.get("type"))))
        for part in parts
    )
    if isinstance(content, Mapping | list | tuple) and not is_parts:
        return json.dumps(as_data(content, "tool's result"), ensure_ascii=False)
    return "\n".join(_read_parts(content)[0])


def is_call(value: object) -> bool:
    function = _function(Keys(value))
    return function.get("name", "tool_name", "function") is not None and function.is_given(*_ARGUMENT_KEYS)


def _function(call: Keys) -> Keys:
    """OpenAI nests the name and arguments under `function`. Inspect gives that key the name alone."""
    function = Keys(call.get("function"))
    return function if function.mapping else call


def _call(keys: Keys) -> Message:
    function = _function(keys)
    name = function.get("name", "tool_name", "function")
    if not isinstance(name, str):
        raise InputError(f"a tool call has no function name: {brief(keys.mapping)}.")
    unread = dict(function.others(("name", "tool_name", "function", "type", "index", "status", *_CALL_IDS)))
    if (unread and not function.is_given(*_ARGUMENT_KEYS)) or "parse_error" in keys:
        raise InputError(f"the call of {brief(name)} has {brief([*unread])}, but no field named arguments.")
    # OpenAI logs the arguments as a JSON string, and a program that logs that string quotes it again.
    field = f"the arguments field of {brief(name)}"
    arguments = as_data(unpack(unpack(function.get(*_ARGUMENT_KEYS) or {}, field) or {}, field), "tool call")
    if not isinstance(arguments, dict):
        raise InputError(f"{field} must be a JSON object, not {brief(arguments)}.")
    call = {"type": "function", "function": {"name": as_text(name, "name"), "arguments": arguments}}
    return call if (call_id := keys.get(*_CALL_IDS)) is None else {"id": str(call_id)} | call


def read_objects(value: object, name: str) -> list[Message]:
    objects = [as_data(unpack(item, name), name) for item in listed(unpack(value, name))]
    if not all(isinstance(item, dict) for item in objects):
        raise InputError(f"{name} must be a list of JSON objects, not {brief(value)}.")
    return objects
