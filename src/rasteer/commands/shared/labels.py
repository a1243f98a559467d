"""Labels, which are replies known to be right, and the files of the review that finds them."""

import os
from pathlib import Path

from rasteer.storage import JsonObject, expanded
from rasteer.tasks import Message, Prompt, Row, row_to_record
from rasteer.tasks.calls import calls_of, content_of

ANSWERS, LABELS, REPLIES = "answers.jsonl", "labels.jsonl", "replies.jsonl"


def is_labels_file(source: object) -> bool:
    path = expanded(source) if isinstance(source, str | os.PathLike) else Path()
    return path.name == LABELS and path.with_name(ANSWERS).is_file()


def label_of(prompt: Prompt, reply: Message | None) -> JsonObject | None:
    """The task row that teaches this reply. An empty one teaches nothing."""
    if reply is None or not (calls_of(reply) or content_of(reply).strip()):
        return None
    begun = prompt.opening if prompt.messages else ""
    answer = reply if calls_of(reply) else content_of(reply).removeprefix(begun)
    return row_to_record(Row(prompt, answer, group="", split=""))
