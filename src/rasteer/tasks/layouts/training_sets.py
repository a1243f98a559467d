"""The layouts of fine-tuning data: Alpaca, ShareGPT, and OpenAI's preferences and functions."""

from collections.abc import Mapping

from rasteer.errors import InputError
from rasteer.tasks import chat
from rasteer.tasks.fields import ANSWER_FIELDS, Fields, field_name, has, has_prompt
from rasteer.tasks.values import as_text, brief, unpack


def openai_preference(fields: Fields) -> Fields:
    if not has(fields, "preferred_output"):
        return fields
    request = unpack(fields.get("input") or {}, "input")
    if not isinstance(request, Mapping):
        raise InputError(f'input must look like {{"messages": [...]}}, not {brief(request)}.')
    replies = {"chosen": fields["preferred_output"], "rejected": fields.get("non_preferred_output")}
    return fields | {field_name(key): value for key, value in request.items()} | replies


def sharegpt(fields: Fields) -> Fields:
    if "conversations" not in fields or has(fields, "messages"):
        return fields
    # A text prompt stays the prompt if the row has an answer for it.
    if has(fields, "prompt") and has(fields, *ANSWER_FIELDS):
        return fields
    tools = chat.read_functions(fields["tools"], "tools") if has(fields, "tools") else None
    return fields | {"messages": fields["conversations"], "tools": tools}


def alpaca(fields: Fields) -> Fields:
    if "instruction" not in fields or has_prompt(fields):
        return fields
    parts = [as_text(fields[name], name) for name in ("instruction", "input", "context") if has(fields, name)]
    if not parts:
        raise InputError("the instruction is empty.")
    history = unpack(fields["history"], "history") if has(fields, "history") else []
    is_list = isinstance(history, list | tuple)
    if not is_list or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in history):
        raise InputError(f"history must be a list of [instruction, reply] pairs, not {brief(history)}.")
    texts = [*(text for pair in history for text in pair), "\n".join(parts)]
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    reply = next((name for name in ("output", "response") if name in fields), None)
    if reply is None or any(has(fields, name) for name in ANSWER_FIELDS if name != "label"):
        return fields | {"messages": turns}
    return fields | {"messages": turns, "completion": fields[reply]}


def functions(fields: Fields) -> Fields:
    if not has(fields, "functions") or isinstance(fields.get("prompt") or None, str):
        return fields
    tools = chat.read_tools(fields["tools"]) if has(fields, "tools") else ()
    return fields | {"tools": [*tools, *chat.read_functions(fields["functions"], "functions")]}
