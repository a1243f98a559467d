"""`rasteer review`"""

import os
import re
from pathlib import Path
from typing import Any

from rasteer import workers
from rasteer.commands.repair.result import Repair
from rasteer.commands.review.judging import judge
from rasteer.commands.review.options import ReviewConfig
from rasteer.commands.review.result import Review
from rasteer.commands.review.reviewer import load_reviewer
from rasteer.commands.review.searching import alone_in, name_of, searching, summary
from rasteer.commands.shared.interface import command
from rasteer.commands.shared.opening import full_name
from rasteer.errors import InputError
from rasteer.storage import digest, expanded


@command
def review(source: Any, log: Any = None, *, config: ReviewConfig) -> Review | Repair:
    """Find a model's bugs in a log by asking about its replies, or judge the replies that a repair changed.

    `review(model, log, output=folder)` writes labels.jsonl, which `repair` takes as its task.
    `review(fix)` takes a repair's folder, and rewrites its `ship`. A second run goes on from the first.
    Both open a local page, unless there is a `reviewer`: a function of `messages` and `reply` that returns
    True, False, None or the right reply.
    """
    if workers.count() > 1:
        raise InputError("A review runs in one process. Start it without torchrun.")
    if log is None:
        folder = _fix_folder(source, config)
        with alone_in(folder):
            if config.reviewer is not None:
                return judge(folder, config.reviewer, config.questions)
            from rasteer.commands.review.on_page import judge_on_page

            return judge_on_page(folder, config)
    if config.output is None:
        config = config.replace(output=_usual_folder(source, log))
    if config.reviewer is None:
        from rasteer.commands.review.on_page import review_on_page

        return review_on_page(source, log, config)
    reviewer = load_reviewer(config.reviewer)
    from rasteer.commands.review.finding import find_bugs

    with searching(source, log, config, reviewer.name) as search:
        find_bugs(search, reviewer, config.questions)
        return summary(search, source, log, config)


def _fix_folder(source: Any, config: ReviewConfig) -> Path:
    folder = source.folder if isinstance(source, Repair) else source
    if not (isinstance(folder, str | os.PathLike) and (expanded(folder) / "results.json").is_file()):
        raise InputError(
            f"{name_of(folder, 'This')} is not the folder of a saved repair. "
            "To find a model's bugs, give a log too: rasteer review MODEL LOG."
        )
    if config.output is not None or config.failures is not None or config.patch is not None:
        raise InputError("-o, --failures and --patch go with a LOG. A repair is judged in its own folder.")
    return expanded(folder)


def _usual_folder(model: Any, log: Any) -> Path:
    """The same one for the same model and log, so that the same command resumes."""
    if not (isinstance(model, str | os.PathLike) and isinstance(log, str | os.PathLike)):
        raise InputError("Name a folder for the answers, with output=.")
    stem = re.sub(r"[^\w.-]+", "-", f"review-{Path(model).name[:40]}-{Path(log).stem[:40]}")
    return Path("rasteer-runs", f"{stem}-{digest(full_name(model), full_name(expanded(log)))[:4]}")
