"""Loads tasks."""

import os
from pathlib import Path
from typing import Any

from rasteer.tasks.built_in.generated import arithmetic, parens
from rasteer.tasks.json_rows import read_json
from rasteer.tasks.records import read_fields, read_row
from rasteer.tasks.rows import Task
from rasteer.tasks.splitting import assign_groups, assign_splits

BUILT_IN = ("parens", "arithmetic", "code-closers")


def load_task(source: Any, *, seed: int = 0, source_folder: Any = None) -> Task:
    if isinstance(source, Task):
        return source
    if source in ("parens", "arithmetic"):
        return Task(source, tuple((parens if source == "parens" else arithmetic)(seed)))
    if isinstance(source, str | os.PathLike):
        name, records = str(source), list(read_json(Path(source)))
    else:
        name, records = "rows", [(record, f"row {n}") for n, record in enumerate(source, 1)]
    rows = [read_row(read_fields(record), where) for record, where in records]
    return Task(name, tuple(assign_splits(assign_groups(rows), seed)))
