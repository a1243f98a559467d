"""Opening the search of `review MODEL LOG`, and summing it up."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import Timeout

from rasteer.commands.repair.options import RepairConfig
from rasteer.commands.review.answers import AnswerFile
from rasteer.commands.review.log_index import LogIndex
from rasteer.commands.review.options import ReviewConfig
from rasteer.commands.review.result import Review
from rasteer.commands.shared.interface import command_line
from rasteer.commands.shared.labels import LABELS
from rasteer.commands.shared.opening import opened
from rasteer.commands.shared.preparing import read_rule
from rasteer.commands.shared.prompts import as_prompt
from rasteer.config.traffic import TRAFFIC
from rasteer.errors import InputError
from rasteer.measure.traffic.prompts import TaskSystems
from rasteer.patches.change import Change
from rasteer.patches.patch import as_patch
from rasteer.storage import expanded
from rasteer.storage.files import locked
from rasteer.tasks import Prompt, Row, load_task, stream_prompts
from rasteer.tasks.chat import answer_text

if TYPE_CHECKING:
    from rasteer.commands.review.finding import BugSearch


@contextmanager
def searching(
    model: Any, log: Any, config: ReviewConfig, by: str, judged: Sequence[Row] = ()
) -> Iterator["BugSearch"]:
    """Every input is read, and so checked, before the model opens. `judged` rows join the given ones."""
    assert config.output is not None
    folder, rule = expanded(config.output), read_rule(config)
    patch = None if config.patch is None else as_patch(config.patch)
    failures = [] if config.failures is None else given_rows(config.failures, config.chat, config.column)
    if any(not row.answer for row in failures):
        raise InputError("Each row of --failures needs the reply that the model should have given.")
    from rasteer.commands.review.finding import BugSearch
    from rasteer.commands.review.pool import Replier

    with closing(LogIndex(_prompts(log, failures, config), config.seed)) as index:
        if not index.total:
            raise InputError(f"{name_of(log, 'The log')} holds no prompts.")
        folder.mkdir(parents=True, exist_ok=True)
        with alone_in(folder):
            file = AnswerFile(folder)
            with opened(model, config, patch) as runner:
                change = patch.change if patch else Change()
                limit = config.max_new_tokens or TRAFFIC.reply_limit
                yield BugSearch(Replier(runner, change, rule, limit), index, file, [*failures, *judged], by)


def given_rows(source: Any, chat: bool = False, column: Sequence[str] | None = None) -> list[Row]:
    """Without the groups and splits that loading chose, since `repair` must choose them among all labels."""
    task = load_task(source, chat=chat, column=column)
    return [
        replace(
            row,
            group="" if row.group in ("all", answer_text(row.answer)) else row.group,
            split=row.split if row.split in task.marked_splits else "",
        )
        for row in task.rows
    ]


def summary(search: "BugSearch", model: Any, log: Any, config: ReviewConfig) -> Review:
    result = search.result(name_of(model, "MODEL"), name_of(log, "LOG"))
    if not any(answer.correction for answer in search.answers):
        return result
    line = command_line(
        "repair", [result.model, str(result.folder / LABELS)], repair_config(result.log, config)
    )
    return replace(result, next_step=line)


def repair_config(log: Any, config: ReviewConfig) -> RepairConfig:
    """The seed decides which prompts are held out, so the repair must have the review's."""
    shared = RepairConfig.of(config.replace(output=None, validate=(), max_new_tokens=None))
    return shared.replace(traffic=log)


def _prompts(log: Any, failures: Sequence[Row], config: ReviewConfig) -> Iterator[tuple[Prompt, str]]:
    """As in `repair`, plain text beside chat failures is a user's message under their system prompt."""
    systems = TaskSystems([row.prompt for row in failures])
    for prompt, where in stream_prompts(log, column=config.column):
        asked = systems.as_asked(prompt)
        yield asked if asked.messages else as_prompt(asked.text, config.chat, config.system), where


@contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    try:
        with locked(folder / ".rasteer-review.lock", timeout=0):
            yield
    except Timeout:
        raise InputError(f"Another review is running in {folder}. Finish that one first.") from None


def name_of(source: Any, otherwise: str) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else otherwise
