"""The assistant's turn inside whatever an API or a tracer wrapped it in."""

import re
from collections.abc import Mapping
from dataclasses import replace

from rasteer.errors import InputError
from rasteer.tasks.fields import Keys
from rasteer.tasks.turns import (
    STOP_REASONS,
    UNFINISHED,
    Turn,
    is_call,
    is_turn,
    is_unfinished,
    merged,
    read_turns,
)
from rasteer.tasks.values import brief, decoded, is_blank

_UNCLEAR = "whose logged reply is no plain text or known response (to learn it as it is, name it in --column)"

_INNER = ("choices", "candidates", "generations", "output", "body", "message", "content")
# JSON text with one of these is an API's response, and not a reply that the model wrote as JSON.
_RESPONSE = re.compile(
    r"""["']((finish|stop|done)_?reason|candidates|generations|tool_?call(s|_?id))["']\s*:"""
    r"""|prompt_?feedback|["'](role|type|object)["']\s*:\s*["'](assistant|model|ai|AIMessage\w*"""
    r"""|constructor|response|function|function_call|tool_use|text|output_text)["']""",
    re.IGNORECASE,
)
# Text like this may be a program's dump of its objects, and is neither fed nor learnt.
_DUMP = re.compile(
    r"""\s*(data: )?[\[{].*["'](\w*tokens|usage\w*|choices|messages?|content|text|parts|role"""
    r"""|outputs?|results?|response|completion|raw|model|error|arguments|args|kwargs)\\*["']\s*:"""
    r"""|\[?[A-Z][\w.]*\(\w+=|(role|content|id)=["']|<.* at 0x|\[object Object\]|(None|null|undefined)\Z""",
    re.DOTALL,
)


def is_dump(text: str) -> bool:
    return bool(_DUMP.match(text) or (text.lstrip().startswith(("{", "[")) and _RESPONSE.search(text)))


def logged_reply(value: object) -> Turn | None:
    """The reply in what is surely a response or a turn, even if it is held as text. Otherwise None."""
    data = decoded(value)
    if isinstance(value, str) and not _RESPONSE.search(value):
        return None
    try:
        return read_reply(data)
    except InputError as error:
        return replace(_text_reply(""), problem=error)


def read_response(value: object) -> Turn:
    """What a log gives as a call's output: a response, or else the reply's bare text."""
    if reply := logged_reply(value):
        return reply
    if isinstance(value, Mapping | list | tuple) or is_dump(str(value)):
        return replace(_text_reply(""), flaw=_UNCLEAR)
    return _text_reply(value)


def read_reply(value: object) -> Turn | None:
    """The assistant's turn in an API's response, a turn, or a list of calls or parts. None for other data."""
    if isinstance(value, Turn):
        return value
    if isinstance(value, list | tuple):
        return _reply_in_list(list(value)) if value else None
    if not isinstance(value, Mapping):
        return None
    keys = Keys(value)
    if keys.get("error") or keys.get("type") in ("errored", "canceled", "expired"):
        return replace(_text_reply(""), flaw="whose request failed")
    if is_turn(value) or is_call(value):
        reply = _reply_in_list([value])
    elif keys.is_given("tool_calls", "function_call") and not keys.is_given("choices"):
        reply = _reply_in_list([{**value, "role": "assistant"}])
    else:
        reply = _reply_in_wrapper(keys)
    # A stream's pieces, and a response that was read too early, have a stop reason of null.
    is_open = keys.is_given(*STOP_REASONS) and keys.get(*STOP_REASONS) is None
    if reply and not reply.flaw and (is_open or is_unfinished(keys)):
        return replace(reply, flaw=UNFINISHED)
    return reply


def _reply_in_wrapper(keys: Keys) -> Turn | None:
    """A response, or one of OpenAI's choices, Gemini's candidates or LangChain's generations."""
    is_choice = keys.is_given(*STOP_REASONS, "generation_info")
    inner = keys.get(*_INNER)
    inner = inner if is_choice else decoded(inner)
    if isinstance(inner, Mapping) and is_choice and not is_turn(inner) and "message" not in inner:
        inner = {"content": None, **inner, "role": "assistant"}
    if isinstance(inner, Mapping | list | tuple):
        return read_reply(inner)
    if is_choice and (text := keys.get("text", "content", "response")) is not None:
        return _text_reply(text)
    return _text_reply("") if is_blank(inner) and (is_choice or keys.is_given(*_INNER[:3])) else None


def _reply_in_list(items: list[object]) -> Turn | None:
    if isinstance(first := items[0], list | tuple):
        return read_reply(first)
    if not all(isinstance(item, Mapping) for item in items):
        return None
    if all(map(is_call, items)) and not any("status" in Keys(item) for item in items):
        return read_turns([{"role": "assistant", "tool_calls": items}])[0]
    are_typed = all("type" in Keys(item) for item in items)
    if any(map(is_turn, items)):
        return _reply_in_turns([Keys(item) for item in items], are_typed)
    if are_typed and not Keys(first).is_given("message", "generation_info"):
        return merged(read_turns([{"role": "assistant", "content": items}]))
    return read_reply(first)


def _reply_in_turns(items: list[Keys], are_pieces: bool) -> Turn | None:
    """Typed items are the pieces of one reply, as in the Responses API. Several bare turns are unclear."""
    if any(item.get("phase") == "final_answer" for item in items):
        items = [item for item in items if item.get("phase") != "commentary"]
    roles = [{"role": "assistant"} if "parts" in item and "role" not in item else {} for item in items]
    turns = read_turns([{**item.mapping, **role} for item, role in zip(items, roles, strict=True)], "answer")
    if others := [turn.message["role"] for turn in turns if not turn.is_reply]:
        raise InputError(f"the answer must be an assistant turn, but its role is {brief(others[0])}.")
    if len(turns) > 1 and not are_pieces:
        return None
    reply = merged(turns) if turns else _text_reply("")
    only_comments = items[-1].get("phase") == "commentary"
    return replace(reply, flaw=UNFINISHED) if only_comments else reply


def _text_reply(content: object) -> Turn:
    return replace(read_turns([{"role": "assistant", "content": content}])[-1], is_raw=True)
