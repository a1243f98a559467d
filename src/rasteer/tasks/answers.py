"""A row's right answers, its rules and its distractors."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice, product
from typing import Any

from rasteer.errors import InputError
from rasteer.tasks.chat import answer_text, as_answer, read_tools
from rasteer.tasks.fields import ANSWER_FIELDS, Fields, Keys, has
from rasteer.tasks.limits import MAX_ANSWERS, MAX_DISTRACTORS
from rasteer.tasks.notes import Notes
from rasteer.tasks.replies import read_reply
from rasteer.tasks.rows import Message
from rasteer.tasks.rules.choosing import load_rule
from rasteer.tasks.turns import is_call, is_turn, refuse_loggers_marks
from rasteer.tasks.values import as_data, as_text, brief, decoded, is_blank, listed, unpack

Answer = str | Message

LIST_IN_CELL = re.compile(r"""\s*\[\s*(["'{].*\]|["'{].*["'],.*|[-\d][-+\d\s.,eE]*\]|\])\s*\Z""", re.DOTALL)
SEVERAL_ANSWERS = "the answer is a list. Any of its items counts as right, and the first is learnt."


def read_answers(fields: Fields, notes: Notes) -> list[Answer]:
    """The answer to learn, and then the others that are right. Empty if the row gives none."""
    given = {name: _answers_in(fields, name, notes) for name in ANSWER_FIELDS if has(fields, name)}
    if not given:
        return []
    first, *others = given
    for other in others:
        if given[other] != given[first]:
            raise InputError(
                f"{first} and {other} both mean the answer, but they disagree: "
                f"{brief(given[first][0])} and {brief(given[other][0])}. Keep one."
            )
    answers = list({answer_text(answer): answer for answer in given[first]}.values())
    if len(answers) > MAX_ANSWERS:
        notes.add(f"only the first {MAX_ANSWERS:,} of the right answers count.")
    return answers[:MAX_ANSWERS]


def _answers_in(fields: Fields, name: str, notes: Notes) -> list[Answer]:
    value = fields[name]
    if isinstance(value, str) and has(fields, "tools"):
        value = _calls_in_text(value, fields["tools"]) or value
    if _lists_values(value):
        return list(islice(_combinations(as_data(value, name)), MAX_ANSWERS + 1))
    if isinstance(value, Mapping) and not is_turn(value):
        # Label Studio lists `choices`, and SQuAD lists `text`.
        texts = Keys(value).get("choices", "text")
        value = texts if isinstance(texts, list) and all(isinstance(text, str) for text in texts) else value
    if not _is_list_of_answers(value):
        return [_answer(value, name)]
    if len(value) > 1 and not fields.get("lists_answers"):
        notes.add(SEVERAL_ANSWERS)
    return [_answer(item, name) for item in value]


def _is_list_of_answers(value: object) -> bool:
    """A list may also be one reply, in pieces: its calls, its parts, or the items of the Responses API."""
    if not isinstance(value, list | tuple):
        return False
    are_turns = all(isinstance(item, Mapping) and "role" in item and "type" not in item for item in value)
    return are_turns or any(not isinstance(item, Mapping | list | tuple) for item in value)


def _answer(value: object, name: str) -> Answer:
    reply = read_reply(value)
    return as_answer(reply) if reply else refuse_loggers_marks(as_text(value, name))


def _calls_in_text(text: str, tools: object) -> list[object] | None:
    """xLAM and tables hold a list of calls as text. It must name the row's own tools to be read so."""
    calls = decoded(text) if text.lstrip().startswith("[") else None
    if not isinstance(calls, list) or not calls:
        return None
    defined = [Keys(tool).at("function.name", "name") for tool in read_tools(tools)]
    if _lists_values(calls):
        return calls if all(name in defined for call in calls for name in call) else None
    are_calls = all(is_call(call) and Keys(call).at("function.name", "name") in defined for call in calls)
    return calls if are_calls else None


def _lists_values(value: object) -> bool:
    """BFCL writes each call as {name: {argument: [each value that is right]}}."""
    return isinstance(value, list) and all(
        isinstance(call, Mapping) and len(call) == 1 and _is_choice_of_values(*call.values())
        for call in value
    )


def _is_choice_of_values(value: object) -> bool:
    return isinstance(value, Mapping) and all(isinstance(values, list) for values in value.values())


def _combinations(calls: list[dict[str, Any]]) -> Iterator[Message]:
    options = [
        [{"type": "function", "function": {"name": name, "arguments": given}} for given in _expanded(values)]
        for call in calls
        for name, values in call.items()
    ]
    return ({"role": "assistant", "content": "", "tool_calls": list(chosen)} for chosen in product(*options))


def _expanded(value: Any) -> list[Any]:
    """Every value that one of BFCL's stands for. A listed "" means that the argument may be left out."""
    if isinstance(value, list):
        return [list(items) for items in islice(product(*map(_expanded, value)), MAX_ANSWERS + 1)]
    if not _is_choice_of_values(value):
        return [value]
    choices = [[one for item in values or [""] for one in _expanded(item)] for values in value.values()]
    return [
        {name: item for name, item in zip(value, chosen, strict=True) if item != ""}
        for chosen in islice(product(*choices), MAX_ANSWERS + 1)
    ]


def read_rules(fields: Fields) -> tuple[str, ...]:
    rules = tuple(as_text(rule, "rule") for rule in _items(fields, "validate"))
    for rule in rules:
        load_rule(rule, trusted=False)
    return rules


def read_distractors(fields: Fields) -> tuple[Answer, ...]:
    items = _items(fields, "distractors")
    if has(fields, "rejected"):
        items.append(fields["rejected"])
    if len(items) > MAX_DISTRACTORS:
        raise InputError(
            f"the row has {len(items):,} distractors, over the limit of {MAX_DISTRACTORS:,}. "
            "Keep the likeliest, or give none, so that the model must write the answer."
        )
    distractors = tuple("" if is_blank(item) else _answer(item, "distractor") for item in items)
    if "" in distractors:
        raise InputError("a distractor is empty.")
    return distractors


def _items(fields: Fields, name: str) -> list[object]:
    value = fields[name] if has(fields, name) else []
    return listed(unpack(value, name) if isinstance(value, str) and LIST_IN_CELL.match(value) else value)
