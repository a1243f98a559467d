"""`rasteer compare`"""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from rasteer.commands.opening import (
    ModelOptions,
    check_choice,
    check_grid,
    check_range,
    opened,
    plain_numbers,
)
from rasteer.commands.preparing import (
    MATCHES,
    command_line,
    describe_model,
    describe_task,
    encode_kept,
    encode_splits,
    keywords,
    read_task,
    recorded,
)
from rasteer.errors import InputError, log, require
from rasteer.results.base import plain
from rasteer.results.comparison import Comparison, ComparisonRow
from rasteer.results.folder import check_free
from rasteer.tasks import SPLITS, Row, Task, load_keep, read_text

if TYPE_CHECKING:
    from rasteer.baselines.contest import Contest
    from rasteer.model.runner import Runner

_RANK_ROWS = tuple(
    f"rank{components}{metric}"
    for components in ("", "-neurons", "-both")
    for metric in ("", "-precision", "-recall")
)
_PEFT_ROWS = ("lora", "ia3")
ROWS = ("base", "fit", *_PEFT_ROWS, *_RANK_ROWS, "circuit", "random", "caa", "restricted", "control")
_NO_PEFT = 'It needs the package peft. In the rasteer checkout, run: pip install ".[peft]"'


@plain_numbers
def compare(
    model: Any,
    task: Any,
    *,
    output: str | os.PathLike | None = None,
    force: bool = False,
    rows: Sequence[str] | None = None,
    max_kl: float = 0.01,
    match: str = "text",
    keep: Any = None,
    seed: int = 0,
    text: str | os.PathLike | None = None,
    steps: int | None = None,
    guard_tokens: int = 4096,
    k: Sequence[int] | None = None,
    gain: Sequence[float] | None = None,
    source_folder: str | os.PathLike | None = None,
    **options: Unpack[ModelOptions],
) -> Comparison:
    """Set `fit` and `rank` beside their rivals, on one split and within one KL budget.

    `rows` picks from `ROWS`; the base model is always shown. `text` is a file of human text on which KL
    is also reported, and which plays no part in any choice. `steps` is for LoRA and IA3. `k` and `gain`
    are the grid of every row that scales by one gain. With `output`, also save the result there.
    """
    rows = [rows] if isinstance(rows, str) else rows
    settings = keywords(compare, locals())
    _check(settings)
    check_free(output, force)
    data = read_task(task, seed, source_folder)
    _need_every_split(data)
    kept = [] if keep is None else load_keep(keep)
    texts = [] if text is None else _paragraphs(Path(text))
    names, skipped = _row_names(rows)
    with opened(model, options) as runner:
        contest = _contest(runner, data, kept, texts, settings)
        found = [_row(contest, name, name in skipped) for name in names]
        command = command_line(
            compare, [runner.name, data.name], settings | {"rows": ",".join(rows or ()) or None}
        )
        used = {"k": contest.sizes, "gain": contest.gains, "steps": contest.steps, "bos": runner.encoder.bos}
        chosen = recorded({name: value for name, value in settings.items() if name != "rows"}) | plain(used)
        result = Comparison(describe_model(runner), describe_task(data), chosen, command, found)
    return result if output is None else result.save(output, force=force)


def _check(settings: dict[str, Any]) -> None:
    check_choice("match", settings["match"], MATCHES)
    check_range("max_kl", settings["max_kl"], 0)
    check_range("guard_tokens", settings["guard_tokens"], 1)
    if settings["steps"] is not None:
        check_range("steps", settings["steps"], 1)
    if settings["rows"] is not None and not settings["rows"]:
        raise InputError(f"rows is empty. Choose from {', '.join(ROWS)}.")
    for name in settings["rows"] or ():
        check_choice("rows", name, ROWS)
    check_grid(settings["k"], settings["gain"])


def _need_every_split(task: Task) -> None:
    for split in SPLITS:
        if not task.split(split):
            raise InputError(
                f"{task.name} has no {split} rows, and a comparison needs train, dev and test rows. "
                f'Add rows, or mark some with "split": "{split}".'
            )


def _paragraphs(path: Path) -> list[str]:
    paragraphs = [part for part in read_text(path).split("\n\n") if part.strip()]
    if not paragraphs:
        raise InputError(f"{path} holds no text.")
    return paragraphs


def _row_names(rows: Sequence[str] | None) -> tuple[list[str], tuple[str, ...]]:
    """The rows to show, and those of them that cannot run for want of peft."""
    names = list(dict.fromkeys(["base", *(rows or ROWS)]))
    if rows is None and find_spec("peft") is None:
        log.warning("Skipping the rows %s. %s", " and ".join(_PEFT_ROWS), _NO_PEFT)
        return names, _PEFT_ROWS
    if set(names) & set(_PEFT_ROWS):
        # Importing it now also keeps that time off the first adapter's bill.
        require("peft", "peft", "Comparing with LoRA and IA3")
    return names, ()


def _contest(
    runner: "Runner", task: Task, keep: list[str | Row], texts: list[str], settings: dict[str, Any]
) -> "Contest":
    from rasteer.baselines.bench import Bench, TimedGuard
    from rasteer.baselines.contest import Contest
    from rasteer.baselines.ledger import Ledger
    from rasteer.baselines.trained import STEPS
    from rasteer.measure.guard import text_passages
    from rasteer.methods.rank import GAINS, SIZES

    encoder, tokens = runner.encoder, settings["guard_tokens"]
    examples, human = encode_splits(runner, task, settings["match"]), text_passages(encoder, texts)
    if texts and not human:
        raise InputError(f"{settings['text']} is too short to measure KL on.")
    kept_rows, passages = encode_kept(runner, task, keep, tokens)
    guard = TimedGuard(runner, settings["seed"], passages, tokens, ledger=Ledger(runner.key))
    bench = Bench(guard, examples["train"], examples["dev"], kept_rows, settings["match"], settings["max_kl"])
    grid = settings["k"] or SIZES, [float(gain) for gain in settings["gain"] or GAINS]
    return Contest(bench, examples["test"], human, *grid, settings["steps"] or STEPS)


def _row(contest: "Contest", name: str, skipped: bool) -> ComparisonRow:
    if skipped:
        return ComparisonRow(name, "skipped", note=_NO_PEFT)
    log.info("Running the row %s.", name)
    return ComparisonRow.from_dict({"name": name} | contest.row(name))
