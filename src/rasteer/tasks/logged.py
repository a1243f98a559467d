"""Checks on what a program logged, which may not be what the model was sent or wrote."""

import re
from itertools import pairwise

from rasteer.tasks.fields import Fields, has
from rasteer.tasks.notes import MASKED, SkippedRowError
from rasteer.tasks.rows import Message

# Layouts set the first two. The others are found only in a program's record of a call.
_SIGNS = ("is_request", "is_log", "request", "call_type", "run_type", "custom_id", "traceid", "error_str")
_MASK = r"[\[<{(*_]+(redacted|masked|filtered|scrubbed|elided|truncated|hidden|omitted)[\]>})*_]+"
_ALL_MASKED = re.compile(rf"\s*({_MASK}|\*{{3,}}|(?-i:REDACTED))\s*", re.IGNORECASE)
_PARTLY_MASKED = re.compile(
    rf"{_MASK}|\.\.\. ?\W?truncated|truncated \d+ (chars|characters|bytes)", re.IGNORECASE
)
_CALLS_AS_TEXT = re.compile(r'\s*\[\s*\{(?=.*"type":\s*"function")(?=.*"id":).*"arguments":', re.DOTALL)


def is_logged(fields: Fields) -> bool:
    """Whether the row is as a log has it, and not one that the user chose and answered."""
    return any(map(fields.get, _SIGNS)) and not has(fields, "answer")


def check_logged_prompt(messages: list[Message]) -> None:
    if any(
        _ALL_MASKED.fullmatch(turn["content"]) or _CALLS_AS_TEXT.match(turn["content"]) for turn in messages
    ):
        raise SkippedRowError(MASKED)
    if messages[-1]["role"] == "user" and not messages[-1]["content"].strip():
        raise SkippedRowError("whose logged question is empty")
    # Some tracers log only the turns that are new, or drop those with no text.
    roles = [turn["role"] for turn in messages]
    before_results = {earlier for earlier, role in pairwise(["", *roles]) if role == "tool"}
    if before_results and ("user" not in roles or not before_results <= {"assistant", "tool"}):
        raise SkippedRowError("whose logged chat lacks the turns that led to a tool's result")


def check_logged_reply(answer: str | Message) -> None:
    if not answer or (isinstance(answer, str) and answer.isspace()):
        raise SkippedRowError("whose logged reply is empty")
    text = str(answer)
    if _ALL_MASKED.fullmatch(text) or _PARTLY_MASKED.search(text) or _CALLS_AS_TEXT.match(text):
        raise SkippedRowError(MASKED)
