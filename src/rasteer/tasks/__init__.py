"""Rows from files and built-ins, their splits, and rules that judge outputs."""

from rasteer.tasks.files import read_paragraphs, read_text
from rasteer.tasks.loading import BUILT_IN, load_keep, load_task, stream_prompts
from rasteer.tasks.records import row_to_record
from rasteer.tasks.rows import SPLITS, SYSTEM_ROLES, Message, Prompt, Row, Task
from rasteer.tasks.rules.base import Rule
from rasteer.tasks.rules.choosing import load_rule

__all__ = [
    "BUILT_IN",
    "SPLITS",
    "SYSTEM_ROLES",
    "Message",
    "Prompt",
    "Row",
    "Rule",
    "Task",
    "load_keep",
    "load_rule",
    "load_task",
    "read_paragraphs",
    "read_text",
    "row_to_record",
    "stream_prompts",
]
