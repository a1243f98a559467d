"""`rasteer review`"""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import Timeout

from rasteer import workers
from rasteer.commands.interface import command, command_line
from rasteer.commands.opening import opened
from rasteer.commands.preparing import read_rule
from rasteer.commands.prompts import as_prompt
from rasteer.config.commands import RepairConfig
from rasteer.config.review import ReviewConfig
from rasteer.config.traffic import TRAFFIC
from rasteer.errors import InputError
from rasteer.measure.traffic.prompts import TaskSystems
from rasteer.patches.change import Change
from rasteer.patches.patch import as_patch
from rasteer.results.repair import Repair
from rasteer.results.review import Review
from rasteer.reviewing.answers import LABELS, AnswerFile
from rasteer.reviewing.judging import judge
from rasteer.reviewing.log_index import LogIndex
from rasteer.reviewing.reviewer import load_reviewer
from rasteer.storage import expanded
from rasteer.storage.files import locked
from rasteer.tasks import Prompt, Row, load_task, stream_prompts

if TYPE_CHECKING:
    from rasteer.reviewing.finding import BugSearch


@command
def review(source: Any, log: Any = None, *, config: ReviewConfig) -> Review | Repair:
    """Find a model's bugs in a log by asking about its replies, or judge the replies that a repair changed.

    `review(model, log, output=folder)` writes labels.jsonl, which `repair` takes as its task.
    `review(fix)` takes a repair's folder, and rewrites its `ship`. A second run goes on from the first.
    `reviewer` is a function of `messages` and `reply` that returns True, False, None or the right reply.
    """
    if workers.count() > 1:
        raise InputError("A review runs in one process. Start it without torchrun.")
    if config.reviewer is None:
        raise InputError("Name the function that answers, with --reviewer.")
    reviewer = load_reviewer(config.reviewer)
    if log is None:
        folder = _fix_folder(source, config)
        with _alone_in(folder):
            return judge(folder, reviewer, config.questions)
    from rasteer.reviewing.finding import find_bugs

    with searching(source, log, config, reviewer.name) as search:
        find_bugs(search, reviewer, config.questions)
        return summary(search, source, log, config)


@contextmanager
def searching(model: Any, log: Any, config: ReviewConfig, by: str) -> Iterator["BugSearch"]:
    """Every input is read, and so checked, before the model opens."""
    if config.output is None:
        raise InputError("Name a folder for the answers, with -o.")
    folder, rule = expanded(config.output), read_rule(config)
    patch = None if config.patch is None else as_patch(config.patch)
    failures = (
        []
        if config.failures is None
        else load_task(config.failures, chat=config.chat, column=config.column).rows
    )
    if any(not row.answer for row in failures):
        raise InputError("Each row of --failures needs the reply that the model should have given.")
    from rasteer.reviewing.finding import BugSearch
    from rasteer.reviewing.pool import Replier

    with closing(LogIndex(_prompts(log, failures, config), config.seed)) as index:
        if not index.total:
            raise InputError(f"{_name(log, 'The log')} holds no prompts.")
        folder.mkdir(parents=True, exist_ok=True)
        with _alone_in(folder):
            file = AnswerFile(folder)
            with opened(model, config, patch) as runner:
                change, limit = (
                    patch.change if patch else Change(),
                    config.max_new_tokens or TRAFFIC.reply_limit,
                )
                yield BugSearch(Replier(runner, change, rule, limit), index, file, failures, by)


def summary(search: "BugSearch", model: Any, log: Any, config: ReviewConfig) -> Review:
    result = search.result(_name(model, "MODEL"), _name(log, "LOG"))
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


def _fix_folder(source: Any, config: ReviewConfig) -> Path:
    folder = source.folder if isinstance(source, Repair) else source
    if not (isinstance(folder, str | os.PathLike) and (expanded(folder) / "results.json").is_file()):
        raise InputError(
            f"{_name(folder, 'This')} is not the folder of a saved repair. "
            "To find a model's bugs, give a log too: rasteer review MODEL LOG -o DIR."
        )
    if config.output is not None or config.failures is not None or config.patch is not None:
        raise InputError("-o, --failures and --patch go with a LOG. A repair is judged in its own folder.")
    return expanded(folder)


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    try:
        with locked(folder / ".rasteer-review.lock", timeout=0):
            yield
    except Timeout:
        raise InputError(f"Another review is running in {folder}. Finish that one first.") from None


def _name(source: Any, otherwise: str) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else otherwise
