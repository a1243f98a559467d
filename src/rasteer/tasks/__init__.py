"""Rows from files and built-ins, their splits, and rules that judge outputs."""

from rasteer.tasks.files import read_text
from rasteer.tasks.loading import BUILT_IN, load_task
from rasteer.tasks.records import row_to_record
from rasteer.tasks.rows import SPLITS, Message, Prompt, Row, Task, hash_rows

__all__ = [
    "BUILT_IN",
    "SPLITS",
    "Message",
    "Prompt",
    "Row",
    "Task",
    "hash_rows",
    "load_task",
    "read_text",
    "row_to_record",
]
