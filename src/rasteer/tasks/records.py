"""Between records (a line of JSON, a row of a table) and task rows."""

import os
from collections.abc import Mapping
from dataclasses import replace

from rasteer.errors import InputError
from rasteer.tasks import chat
from rasteer.tasks.answers import Answer, read_answers, read_distractors, read_rules
from rasteer.tasks.fields import (
    ANSWER_FIELDS,
    HOW_TO_MAP,
    Fields,
    Keys,
    field_name,
    has,
    listed_names,
    merge_fields,
)
from rasteer.tasks.limits import check_row_size
from rasteer.tasks.logged import check_logged_prompt, check_logged_reply, is_logged
from rasteer.tasks.notes import Notes
from rasteer.tasks.rows import SPLITS, Message, Prompt, Row
from rasteer.tasks.turns import Turn, is_turn, read_turns, refuse_loggers_marks
from rasteer.tasks.values import as_flag, as_text, brief, decoded, is_blank, listed, turns_in_cell

SPLIT_NAMES = {name: name for name in SPLITS} | dict.fromkeys(("validation", "val", "valid"), "dev")

# The group or split of a row that names none, until `splitting` fills it in.
UNSET = ""

_CONVERSATION_KEYS = ("conversation_id", "session_id", "thread_id", "chat_id", "trace_id")


def read_fields(record: object) -> Fields:
    """A record under tidy names. Unknown fields stay, so that messages can name them."""
    if not isinstance(record, Mapping):
        raise InputError(f'a row must look like {{"prompt": ..., "answer": ...}}, not {brief(record)}.')
    check_row_size(record)
    return merge_fields(record.items())


def in_split(record: object, split: str) -> object:
    """A record from a part that is named after a split. The part's name outranks the record's own."""
    if not isinstance(record, dict) or is_empty(record):
        return record
    others = {key: value for key, value in record.items() if field_name(key) != "split"}
    return type(record)(others, split=split)


def is_empty(record: object) -> bool:
    return all(map(is_blank, record.values())) if isinstance(record, Mapping) else is_blank(record)


def with_turns(fields: Fields, given: Fields) -> Fields:
    """`fields` with its chat, if any, as `Turn`s in `messages`. `given` is the record as written."""
    cells = {name: turns_in_cell(fields[name], name) for name in ("prompt", "completion") if name in fields}
    # Only a prompt of turns shows that a completion of turns is not meant as text.
    fields = _with_shared_prompt(fields | cells if isinstance(cells.get("prompt"), list) else fields)
    prompt = fields["prompt"] if has(fields, "prompt") else ""
    if isinstance(prompt, list | tuple) and not has(fields, "messages"):
        return fields | {"prompt": "", "messages": read_turns(prompt, "prompt")}
    turns = read_turns(fields["messages"]) if has(fields, "messages") else []
    contents = [turn.message["content"] for turn in turns]
    if turns and prompt != "" and as_text(prompt, "prompt") not in contents:
        raise InputError("the row has both prompt and messages, and they disagree. Keep one.")
    if prompt == "" and not turns:
        raise InputError(_why_no_prompt(fields, given))
    return fields | {"prompt": prompt, "messages": turns}


def read_row(fields: Fields, given: Fields, notes: Notes) -> Row:
    """A row from `with_turns`, once any reply to learn has been taken out of its messages."""
    answers, rules, distractors = read_answers(fields, notes), read_rules(fields), read_distractors(fields)
    if not answers and not rules and not any(name in fields for name in ANSWER_FIELDS):
        raise InputError(_why_no_answer(fields, given))
    if is_logged(fields) and isinstance(fields.get("completion"), Turn):
        check_logged_reply(answers[0])
    if not all(answers) or not (answers or rules):
        raise InputError("the answer is empty.")
    for answer in answers:
        _check_answer(answer, distractors, fields)
    answer, *alternatives = answers or [""]
    row = read_prompt(without_logged_reply(fields, answer), notes.where)
    return replace(row, answer=answer, distractors=distractors, alternatives=tuple(alternatives), rules=rules)


def _check_answer(answer: Answer, distractors: tuple[Answer, ...], fields: Fields) -> None:
    if answer in distractors:
        raise InputError(f"the answer {brief(answer)} is also a distractor, so the row can never be right.")
    is_parallel = not isinstance(answer, str) and len(answer["tool_calls"]) > 1
    if is_parallel and as_flag(fields.get("parallel_tool_calls")) is False:
        raise InputError("the answer makes several tool calls, but parallel_tool_calls is false.")


def without_logged_reply(fields: Fields, answer: Answer) -> Fields:
    """An answer continues a last assistant turn, unless that turn is plainly a whole reply."""
    turns: list[Turn] = fields["messages"]
    is_taken_out = isinstance(fields.get("completion"), Turn) and not fields.get("is_request")
    if not turns or not turns[-1].is_reply or is_taken_out:
        return fields
    last = turns[-1].message
    has_call = "tool_calls" in last or not isinstance(answer, str)
    is_whole = turns[-1].problem or has_call or has(fields, "target", "label") or fields.get("is_log")
    return fields | {"messages": turns[:-1]} if is_whole or last["content"] == answer else fields


def read_prompt(fields: Fields, where: str) -> Row:
    """A row from `with_turns`, with the answer ""."""
    text, messages = as_text(fields["prompt"], "prompt"), [turn.checked() for turn in fields["messages"]]
    if not text and not messages:
        raise InputError("messages has no turn before the answer.")
    if is_logged(fields):
        check_logged_prompt(messages or [{"role": "user", "content": text}])
    if messages or needs_chat(fields):
        prompt = _chat_prompt(messages or [{"role": "user", "content": text}], fields)
    else:
        prompt = Prompt(refuse_loggers_marks(text))
    group = as_text(fields["group"], "group") if has(fields, "group") else UNSET
    conversation = str(Keys(fields).get(*_CONVERSATION_KEYS) or "")
    return Row(prompt, "", (), group, read_split(fields.get("split")), where, conversation=conversation)


def as_chat(row: Row) -> Row:
    """A raw prompt becomes a user turn, and so its answer a whole reply."""
    if row.prompt.messages:
        return row
    return replace(row, prompt=Prompt(messages=({"role": "user", "content": row.prompt.text},)))


def read_split(value: object) -> str:
    name = "" if is_blank(value) else field_name(as_text(value, "split"))
    if name and name not in SPLIT_NAMES:
        raise InputError(f"the split is {brief(value)}; it must be train, dev or test.")
    return SPLIT_NAMES.get(name, UNSET)


def row_to_record(row: Row) -> Fields:
    """The JSON form of a row. A group or split of "" is left out, for `load_task` to choose.

    Other columns may be private, so they are written only for a row without an answer, whose rules read them.
    """
    prompt = row.prompt
    answers = [row.answer, *row.alternatives]
    if prompt.tools and isinstance(row.answer, str) and row.answer.lstrip().startswith("["):
        # Bare, this text might be read back as a list of calls.
        answers[0] = {"role": "assistant", "content": row.answer}
    record = {
        "prompt": "" if prompt.messages else prompt.text,
        "messages": list(prompt.messages),
        "tools": list(prompt.tools),
        "answer": answers if row.alternatives else answers[0],
        "distractors": list(row.distractors),
        "validate": list(row.rules),
        "other_columns": {} if row.answer else dict(row.columns),
        "group": row.group,
        "split": row.split,
    }
    return {name: value for name, value in record.items() if value}


def _why_no_prompt(fields: Fields, given: Fields) -> str:
    if "prompt" in fields or "messages" in fields:
        return "the prompt is empty."
    nested = (
        (f"{name}.{key}", item) for name, value in given.items() for key, item in Keys(value).others(())
    )
    chats = (f"messages={path}" for path, item in nested if isinstance(item, list) and is_turn(item[0]))
    example = next(chats, "prompt=vars.question")
    return (
        "there is no prompt. A row needs a field named prompt or messages; "
        f"this one has {listed_names(given)}. {HOW_TO_MAP} "
        f"For a nested field, give its path, as in --column {example}."
    )


def _why_no_answer(fields: Fields, given: Fields) -> str:
    name = next((name for name in ("response", "output", "reply") if has(given, name)), "NAME")
    return (
        f"there is no answer. A row needs {'a last assistant turn, or ' * bool(fields['messages'])}a field "
        f"named answer, label, completion or target; this one has {listed_names(given)}. "
        f"To read another, pass --column answer={name}."
    )


def _with_shared_prompt(fields: Fields) -> Fields:
    """Preference pairs often repeat the prompt inside both `chosen` and `rejected`."""
    if not has(fields, "chosen"):
        return fields
    fields = fields | {name: turns_in_cell(fields.get(name), name) for name in ("chosen", "rejected")}
    chosen, rejected = fields["chosen"], fields["rejected"]
    if isinstance(chosen, list | tuple) and len(chosen) > 1:
        return fields | _split_conversations(read_turns(chosen, "chosen"), rejected)
    if has(fields, "prompt", "messages") or not rejected:
        return fields
    if not isinstance(chosen, str) or not isinstance(rejected, str):
        return fields
    # The cut falls before the last shared space, so that no word is split and answers keep their space.
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are not paths)
    cut = max(shared.rfind(" "), shared.rfind("\n"), 0)
    return fields | {"prompt": chosen[:cut], "chosen": chosen[cut:], "rejected": rejected[cut:]}


def _split_conversations(chosen: list[Turn], rejected: object) -> Fields:
    if not chosen or chosen[0].is_reply:
        raise InputError("chosen holds several replies; a row has one answer.")
    if isinstance(rejected, list | tuple) and len(rejected) > 1:
        rejected = chat.read_messages(rejected, "rejected")
        if rejected[:-1] != [turn.checked() for turn in chosen[:-1]]:
            raise InputError("chosen and rejected must differ only in their last turn.")
        rejected = rejected[-1:]
    return {"prompt": None, "messages": chosen[:-1], "chosen": chosen[-1].checked(), "rejected": rejected}


def needs_chat(fields: Fields) -> bool:
    """Whether a text prompt comes with something that only a chat template can express."""
    answers = map(fields.get, ANSWER_FIELDS)
    replies = [reply for given in answers for reply in listed(given)]
    has_turn = any(isinstance(reply, Turn) and not reply.is_raw for reply in replies)
    has_object = any(isinstance(reply, Mapping) and "choices" not in Keys(reply) for reply in replies)
    return has_turn or has_object or has(fields, "system", "tools")


def _chat_prompt(messages: list[Message], fields: Fields) -> Prompt:
    if has(fields, "system"):
        system = system_turn(fields["system"]).checked()
        if messages[0]["role"] != "system":
            messages = [system, *messages]
        elif messages[0]["content"] != system["content"]:
            raise InputError("the system field and the system turn disagree. Keep one.")
    tools = chat.read_tools(fields["tools"]) if has(fields, "tools") else ()
    return Prompt(messages=tuple(messages), tools=tools)


def system_turn(value: object) -> Turn:
    """Instructions as text, as a list of parts, or as Gemini's object with `parts`."""
    if isinstance(value, str) and value.startswith(("[{", "{")) and ("'text'" in value or '"text"' in value):
        parts = decoded(value)
        is_parts = isinstance(parts, list) and all(Keys(part).get("type") == "text" for part in parts)
        value = parts if is_parts or "parts" in Keys(parts) else value
    content = Keys(value).get("parts", "content", "text") if isinstance(value, Mapping) else value
    return read_turns([{"role": "system", "content": content or as_text(value, "system")}])[-1]
