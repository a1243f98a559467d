"""Inspect's eval logs, and their samples."""

import re
from collections.abc import Mapping
from typing import Any

from rasteer.tasks.fields import Fields, Keys, without
from rasteer.tasks.values import decoded, listed

_ATTACHMENT = re.compile(r"attachment://(\w+)")


def samples(keys: Keys) -> list[object] | None:
    if "eval" not in keys or not keys.is_given("samples", "plan", "status"):
        return None
    return [sample(dict(item)) for item in listed(keys.get("samples")) if isinstance(item, Mapping)] or [{}]


def sample(fields: Fields) -> Fields:
    """The chat as the model was sent it, without the transcript of events, which may be huge."""
    if "epoch" not in fields or "target" not in fields or not fields.keys() & {"input", "messages"}:
        return fields
    keys = Keys(fields)
    events = [Keys(event) for event in listed(decoded(keys.get("events")))]
    # Any later call may be a grader's.
    tools = next((event.get("tools") for event in events if event.get("event") == "model"), None)
    chat = decoded(keys.get("messages", "input"))
    chat = [{"role": "user", "content": keys.get("input")}] if not isinstance(chat, list) else chat
    sent = _resolved({"messages": chat, "tools": tools}, Keys(keys.get("attachments")).mapping)
    kept = without(fields, "epoch", "input", "output", "events", "attachments", "store", "scores", "target")
    kept = (
        {name: value for name, value in kept.items() if not name.endswith("_pool")} | sent | {"is_log": True}
    )
    scores = Keys(keys.get("scores"))
    if (target := keys.get("target")) is None:
        is_wrong = any(Keys(score).get("value") == "I" for score in scores.mapping.values())
        choices = listed(keys.at("output.choices"))
        ending = "error" if keys.get("error", "limit") else Keys(choices[0]).get("stop_reason")
        return kept | {"finish_reason": ending} | ({"feedback": False} if is_wrong else {})
    # The scorer of multiple choice looks for its letters behind this word.
    if "choice" in scores and "ANSWER: " in str(sent["messages"]):
        target = "ANSWER: " + ",".join(map(str, listed(target)))
    return kept | {"target": target, "lists_answers": True}


def _resolved(value: Any, attachments: Mapping[str, object]) -> Any:
    """Long texts are stored once, and referred to."""
    if isinstance(value, dict):
        return {key: _resolved(item, attachments) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolved(item, attachments) for item in value]
    reference = _ATTACHMENT.fullmatch(value) if isinstance(value, str) else None
    return attachments.get(reference[1], value) if reference else value
