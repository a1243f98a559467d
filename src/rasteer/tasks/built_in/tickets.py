"""A small chat task: sort a customer's message, and reply with one word."""

import tomllib
from importlib.resources import files

from rasteer.tasks.rows import Prompt, Row


def tickets() -> list[Row]:
    """The rows name no split, so the seed deals them."""
    task = tomllib.loads((files("rasteer.tasks.built_in") / "tickets.toml").read_text(encoding="utf-8"))
    system = {"role": "system", "content": task["system"]}
    rows = []
    for label, messages in task["messages"].items():
        for number, message in enumerate(messages, 1):
            prompt = Prompt(messages=(system, {"role": "user", "content": message}))
            where = f"tickets, group {label}, row {number}"
            rows.append(Row(prompt, label, group=label, split="", where=where))
    return rows
