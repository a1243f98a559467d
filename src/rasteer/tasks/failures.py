"""Names a wrong reply's kind of failure, in words that the model's owner would use."""

import json
import re
from collections.abc import Collection
from typing import Any

from rasteer.tasks.calls import (
    Call,
    calls_of,
    content_of,
    normal_call,
    schema_errors,
    schemas_of,
    shown_call,
    turn_of,
    ungrounded_arguments,
)
from rasteer.tasks.rows import Message, Prompt
from rasteer.tasks.rules.schema import json_within
from rasteer.tasks.rules.sentences import sentences

_ANOTHER_FORM = "gave the right answer in another form"
_UNREADABLE = "wrote a call that cannot be read"
_QUESTION_MARK = re.compile("[?\uff1f\u061f]")
# Where a task's labels are not known, a few words that make no sentence are taken for one.
_LABEL = re.compile(r"[^\s.?!]{1,40}(?: [^\s.?!]{1,40}){0,2}\.?")


def describe_failure(
    prompt: Prompt,
    wrong: str | Message,
    right: str | Message | None = None,
    labels: Collection[str] | None = None,
) -> str:
    """A phrase such as "invented a value for city", equal for failures of one kind.

    `labels` are all the answers of a task that has only a few, and are empty for any other task.
    """
    if calls_of(wrong):
        return _judged_alone(prompt, wrong) if right is None else _of_calls(prompt, wrong, right)
    text = content_of(wrong).strip()
    if not text:
        return "said nothing"
    if any(
        re.search(rf"""{re.escape(name)}(["']\s*[,}}>:]|\s*[<{{\[]|[(>])""", text)
        for name in schemas_of(prompt.tools)
    ):
        return _UNREADABLE
    if right is None:
        return f"said {text}" if _LABEL.fullmatch(text) else "said something else"
    if due := calls_of(right):
        return f"made no call where {_names(due)} was due"
    return _of_text(text, content_of(right).strip(), labels)


def is_question(turn: str | Message) -> bool:
    return not calls_of(turn) and bool(_QUESTION_MARK.search(content_of(turn)))


def asks_first(turn: str | Message) -> bool:
    """The reply "Which city?" does, and "Hello! How can I help?" does not."""
    return not calls_of(turn) and any(map(is_question, sentences(content_of(turn))[:1]))


def _names(calls: list[Call]) -> str:
    return " and ".join(sorted({call.name for call in calls}))


def _judged_alone(prompt: Prompt, wrong: str | Message) -> str:
    calls = calls_of(wrong)
    if unknown := [call for call in calls if call.name not in schemas_of(prompt.tools)]:
        return f"called {_names(unknown)}, which is no tool"
    if invented := ungrounded_arguments(prompt, wrong):
        return f"invented a value for {invented[0][1]}"
    if schema_errors(wrong, prompt.tools):
        return f"gave {_names(calls)} arguments that it does not take"
    return f"called {_names(calls)} wrongly"


def _of_calls(prompt: Prompt, wrong: str | Message, right: str | Message) -> str:
    made, due = calls_of(wrong), calls_of(right)
    if not due:
        instead = "a question" if asks_first(right) else "no call"
        return f"called {_names(made)} where {instead} was due"
    made, due = _unmatched(made, due, prompt), _unmatched(due, made, prompt)
    if not made:
        return f"left out a call of {_names(due)}" if due else "made the right call, in a wrong reply"
    if not due:
        return f"made an extra call of {_names(made)}"
    call, twin = made[0], next((other for other in due if other.name == made[0].name), None)
    if twin is None:
        return f"called {call.name} where {_names(due)} was due"
    if not isinstance(call.arguments, dict):
        return _UNREADABLE
    key = _differing_keys(call.arguments, twin.arguments)[0]
    is_invented = any(key == name for _, name, _ in ungrounded_arguments(prompt, turn_of("", [call])))
    return f"invented a value for {key}" if is_invented else _of_field(key, call.arguments, twin.arguments)


def _unmatched(calls: list[Call], others: list[Call], prompt: Prompt) -> list[Call]:
    """The calls, in their normal form, that are left when each of the `others` has taken its equal."""
    left = [normal_call(call, prompt.tools) for call in calls]
    for other in others:
        shown = list(map(shown_call, left))
        if (wanted := shown_call(normal_call(other, prompt.tools))) in shown:
            del left[shown.index(wanted)]
    return left


def _differing_keys(given: dict[str, Any], due: dict[str, Any]) -> list[str]:
    def spelt(fields: dict[str, Any], key: str) -> str:
        return json.dumps(fields[key], sort_keys=True) if key in fields else ""

    return [key for key in due | given if spelt(given, key) != spelt(due, key)]


def _of_field(key: str, given: dict[str, Any], due: dict[str, Any]) -> str:
    if key not in given:
        return f"left out {key}"
    if key not in due:
        return f"added {key}"
    if isinstance(given[key], dict) and isinstance(due[key], dict):
        return _of_objects(given[key], due[key]) or f"gave a wrong value for {key}"
    return f"gave a wrong value for {key}"


def _of_objects(given: dict[str, Any], due: dict[str, Any]) -> str | None:
    return next((_of_field(key, given, due) for key in _differing_keys(given, due)), None)


def _of_text(text: str, right: str, labels: Collection[str] | None) -> str:
    if labels is None:
        labels = [one for one in (text, right) if _LABEL.fullmatch(one) and not first_object(one)]
    said = label_at_start(text, labels)
    if right in labels and said and _letters(said) != _letters(right):
        return f"{said} for {right}"
    if text != right and label_at_start(text, [right]):
        return "ran on after the right answer"
    if (due := first_object(right)) is not None:
        given = first_object(text)
        return "wrote no JSON object" if given is None else _of_objects(given, due) or _ANOTHER_FORM
    if _letters(text) == _letters(right):
        return _ANOTHER_FORM
    return "gave none of the labels" if right in labels else "said something else"


def _letters(text: str) -> str:
    """Text of symbols alone, such as brackets, stays as it is."""
    return re.sub(r"\W+", "", text).casefold() or text


def label_at_start(text: str, labels: Collection[str]) -> str | None:
    """The longest, and not within a word: "Nothing" does not start with "No"."""
    begun = (label for label in labels if label and text.startswith(label))
    whole = (label for label in begun if not re.fullmatch(r"\w\w", label[-1] + text[len(label) :][:1]))
    return max(whole, key=len, default=None)


def first_object(text: str) -> dict[str, Any] | None:
    """The first JSON value in `text`, if it is an object or a list that starts with one."""
    value = json.loads(next(json_within(text), "null"))
    value = value[0] if isinstance(value, list) and value else value
    return value if isinstance(value, dict) else None
