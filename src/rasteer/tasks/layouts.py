"""Other tools' row layouts, in rasteer's own fields: Alpaca, ShareGPT, OpenAI's, and rated replies."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rasteer.errors import InputError
from rasteer.tasks import chat
from rasteer.tasks.fields import ANSWER_FIELDS, Fields, field_name, has, without
from rasteer.tasks.values import as_flag, as_text, brief, is_blank, turns_in_cell, unpack


def in_own_fields(fields: Fields) -> Fields:
    for convert in (_openai_preference, _sharegpt, _alpaca, _functions):
        fields = convert(fields)
    return fields


def _has_prompt(fields: Fields) -> bool:
    return has(fields, "prompt") or has(fields, "messages")


def _openai_preference(fields: Fields) -> Fields:
    if not has(fields, "preferred_output"):
        return fields
    request = unpack(fields.get("input") or {}, "input")
    if not isinstance(request, Mapping):
        raise InputError(f'input must look like {{"messages": [...]}}, not {brief(request)}.')
    replies = {"chosen": fields["preferred_output"], "rejected": fields.get("non_preferred_output")}
    return fields | {field_name(key): value for key, value in request.items()} | replies


def _sharegpt(fields: Fields) -> Fields:
    if "conversations" not in fields or has(fields, "messages"):
        return fields
    # A text prompt stays the prompt if the row has an answer for it.
    if has(fields, "prompt") and any(has(fields, name) for name in ANSWER_FIELDS):
        return fields
    tools = chat.read_functions(fields["tools"], "tools") if has(fields, "tools") else None
    return fields | {"messages": fields["conversations"], "tools": tools}


def _alpaca(fields: Fields) -> Fields:
    if "instruction" not in fields or _has_prompt(fields):
        return fields
    parts = [as_text(fields[name], name) for name in ("instruction", "input", "context") if has(fields, name)]
    if not parts:
        raise InputError("the instruction is empty.")
    history = unpack(fields["history"], "history") if has(fields, "history") else []
    if not isinstance(history, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in history
    ):
        raise InputError(f"history must be a list of [instruction, reply] pairs, not {brief(history)}.")
    texts = [*(text for pair in history for text in pair), "\n".join(parts)]
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    reply = next((name for name in ("output", "response") if name in fields), None)
    if reply is None or any(has(fields, name) for name in ANSWER_FIELDS if name != "label"):
        return fields | {"messages": turns}
    return fields | {"messages": turns, "completion": fields[reply]}


def _functions(fields: Fields) -> Fields:
    if not has(fields, "functions") or isinstance(fields.get("prompt") or None, str):
        return fields
    tools = chat.read_tools(fields["tools"]) if has(fields, "tools") else ()
    return fields | {"tools": [*tools, *chat.read_functions(fields["functions"], "functions")]}


@dataclass
class Targets:
    """Picks the replies that a file's ratings and weights say to learn, and counts the rows without one."""

    rated_down: list[str] = field(default_factory=list)
    unweighted: list[str] = field(default_factory=list)
    _is_rated: bool | None = None

    def of(self, fields: Fields, where: str) -> list[Fields]:
        fields, is_good = self.unrated(fields)
        if not is_good:
            self.rated_down.append(where)
            return []
        found = _weighted_replies(fields)
        if not found:
            self.unweighted.append(where)
        return found

    def unrated(self, fields: Fields) -> tuple[Fields, bool]:
        """The row without its thumbs up or down, and whether its reply is a good one."""
        if has(fields, "kto_tag"):
            if (tag := as_flag(fields["kto_tag"])) is None:
                raise InputError(f"kto_tag must be true or false, not {brief(fields['kto_tag'])}.")
            return fields, tag
        if not has(fields, "label") or not _has_reply_beside_label(fields):
            return fields, True
        # Beside `answer`, a 0 or 1 is more likely the number of a class.
        rating = as_flag(fields["label"], digits=not has(fields, "answer") and not has(fields, "target"))
        if self._is_rated not in (None, rating is not None):
            raise InputError(
                f"label is {brief(fields['label'])}, so it is a thumbs up or down in some rows only. "
                "Write every rating as true or false, or name the field answer if it is one."
            )
        self._is_rated = rating is not None
        return (fields, True) if rating is None else (without(fields, "label"), rating)

    def warnings(self) -> list[str]:
        reasons = {"a thumbs down": self.rated_down, "a weight of 0 on every reply": self.unweighted}
        return [
            f"Skipped {len(rows):,} row{'s' * (len(rows) > 1)} with {reason}, first at {rows[0]}."
            for reason, rows in reasons.items()
            if rows
        ]


def _has_reply_beside_label(fields: Fields) -> bool:
    replies = [fields[name] for name in ANSWER_FIELDS if name != "label" and has(fields, name)]
    if replies:
        return all(str(reply).lower() != str(fields["label"]).lower() for reply in replies)
    turns = fields["messages"] if has(fields, "messages") else fields.get("prompt")
    if not has(fields, "messages") and not isinstance(turns := turns_in_cell(turns, "prompt"), list | tuple):
        return False
    return [turn["role"] for turn in chat.read_messages(turns)[-1:]] == ["assistant"]


def _weighted_replies(fields: Fields) -> list[Fields]:
    """Once a conversation gives any weight, each reply is a target unless its weight is 0, as at OpenAI."""
    if not has(fields, "messages") or any(has(fields, name) for name in ANSWER_FIELDS):
        return [fields]
    turns = chat.listed_turns(fields["messages"])
    weights = [chat.turn_fields(turn).get("weight") for turn in turns]
    if all(map(is_blank, weights)):
        return [fields]
    found = []
    for count, (turn, weight) in enumerate(zip(turns, weights, strict=True), 1):
        if chat.read_turn(turn)["role"] == "assistant":
            if (wanted := is_blank(weight) or as_flag(weight)) is None:
                raise InputError(f"the weight of turn {count} must be 0 or 1, not {brief(weight)}.")
            if wanted:
                found.append(fields | {"messages": turns[:count]})
    return found
