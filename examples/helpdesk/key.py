"""Answers `rasteer review` in your place, from key.csv: `--reviewer examples/helpdesk/key.py:review`."""

import csv
from pathlib import Path

with Path(__file__).with_name("key.csv").open(encoding="utf-8", newline="") as file:
    LABELS = {row["message"]: row["label"] for row in csv.DictReader(file)}


def review(messages: list[dict], reply: dict) -> bool | str | None:
    """True for a right reply, the right label for a wrong one, and None to skip an unknown message."""
    label = LABELS.get(messages[-1]["content"])
    return reply["content"] == label or label
