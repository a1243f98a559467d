"""The files of a repair that hold its changed replies and their judgements, and task rows made of them."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter

from rasteer.commands.shared.folder import read_stored, validating
from rasteer.commands.shared.labels import label_of
from rasteer.commands.shared.output_file import json_lines
from rasteer.measure.traffic.kinds import FORMAT
from rasteer.measure.traffic.records import Changes, Judgement, ReplyChange, prompt_of
from rasteer.storage import parse_json
from rasteer.tasks import Message, read_text
from rasteer.tasks.calls import shown_turn


def read_changes(file: Path) -> Changes | None:
    with validating(file):
        return TypeAdapter(Changes).validate_python(read_stored(file, FORMAT)) if file.is_file() else None


def read_judgements(file: Path) -> list[Judgement]:
    lines = read_text(file).split("\n") if file.is_file() else []
    judgements, schema = [], TypeAdapter(Judgement)
    for number, line in enumerate(lines, 1):
        if line.strip():
            with validating(where := f"{file}, line {number},"):
                judgements.append(schema.validate_python(parse_json(line, where)))
    return judgements


def rows_to_correct(changes: Changes) -> str:
    """For an editor: task rows that end with the patched model's reply, and have the old one as `before`."""
    records = []
    for change in changes["replies"]:
        if record := label_of(prompt_of(change), _whole(change, "after")):
            if prompt_of(change).wants_whole_reply:
                record["messages"].append(change["after"])
                del record["answer"]
            records.append(record | {"before": shown_turn(change["before"])})
    return json_lines(records)


def judged_rows(changes: Changes, judgements: Sequence[Judgement]) -> str:
    """Task rows for another round: each prompt with the reply that was confirmed, or else its correction."""
    by_id, records = {judgement["id"]: judgement for judgement in judgements}, []
    for change in changes["replies"]:
        if judgement := by_id.get(change["id"]):
            was_right = judgement["before"] and not change["broke_rule"]
            side = "before" if was_right else "after" if judgement["after"] else None
            reply = _whole(change, side) if side else judgement["correction"]
            records.append(label_of(prompt_of(change), reply))
    return json_lines(filter(None, records))


def _whole(change: ReplyChange, side: str) -> Message | None:
    """As an answer, a reply that was cut off would teach the model to stop there."""
    return None if side in change["cut"] else change["before"] if side == "before" else change["after"]
