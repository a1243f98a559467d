"""`rasteer preview`"""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import Any

from rasteer.commands.opening import check_choice, check_range, plain_numbers
from rasteer.commands.preparing import MATCHES
from rasteer.errors import log
from rasteer.measure.preview import chat_note, show_row
from rasteer.results.preview import Preview
from rasteer.tasks import SPLITS, load_task


@plain_numbers
def preview(
    model: Any,
    task: Any,
    *,
    rows: int = 3,
    match: str = "text",
    chat: bool = False,
    column: Mapping[str, str] | Sequence[str] | None = None,
    seed: int = 0,
    source_folder: str | os.PathLike | None = None,
    tokenizer: Any = None,
    bos: bool | None = None,
    trust_remote_code: bool = False,
) -> Preview:
    """The first `rows` rows, or all for 0, exactly as they are fed and scored. No weights are loaded.

    Every row is encoded, so whatever `repair` would refuse in a row is refused here.
    """
    check_range("rows", rows, 0)
    check_range("seed", seed, 0)
    check_choice("match", match, MATCHES)
    loaded = load_task(task, seed=seed, source_folder=source_folder, chat=chat, column=column)
    from rasteer.measure.examples import encode_rows
    from rasteer.model.weightless import load_encoder

    encoder = load_encoder(model, tokenizer, bool(bos), trust_remote_code)
    examples = encode_rows(encoder, loaded.rows, match)
    warnings = [*filter(None, [chat_note(encoder, loaded.rows)]), *loaded.warnings]
    for warning in warnings:
        log.warning("%s", warning)
    counts = Counter((row.group, row.split) for row in loaded.rows)
    return Preview(
        task=loaded.name,
        match=match,
        rows=[show_row(encoder, example) for example in examples[: rows or None]],
        splits={split: len(loaded.split(split)) for split in SPLITS},
        groups={group: {split: counts[group, split] for split in SPLITS} for group in loaded.groups},
        tokens={
            "prompt": _spread([len(example.context) for example in examples]),
            "answer": _spread([len(example.answer.tokens) for example in examples]),
        },
        template=encoder.template_settings,
        warnings=warnings,
    )


def _spread(lengths: list[int]) -> dict[str, int]:
    return {"min": min(lengths), "median": median_low(lengths), "max": max(lengths)}
