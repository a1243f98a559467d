"""`rasteer compare`"""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rasteer.commands.interface import command, command_line
from rasteer.commands.opening import opened
from rasteer.commands.preparing import read_rule, read_sample, read_task
from rasteer.config.commands import COMPARE_ROWS, RULE_ROWS, TRAFFIC_ROWS, CompareConfig
from rasteer.errors import InputError, log, require
from rasteer.results.comparison import Comparison, ComparisonRow
from rasteer.results.folder import check_free
from rasteer.tasks import SPLITS, Task, load_keep, read_paragraphs
from rasteer.tasks.rules.choosing import load_mender

_PEFT_ROWS = ("lora", "lora-plain", "lora-replay", "ia3")
_NO_PEFT = 'It needs the package peft. In the rasteer checkout, run: pip install ".[peft]"'


@command
def compare(model: Any, task: Any, config: CompareConfig) -> Comparison:
    """Set rasteer's methods beside LoRA, few-shot prompts and other baselines, on one task.

    The base model is always shown. `k` and `gain` are the grid of every row that scales by one gain.
    With `traffic` or `validate`, the default rows are the few that suit that job.
    """
    check_free(config.output, config.force, makes_patch=False)
    rule, mend = read_rule(config), load_mender(config.mend, config.rule_timeout)
    data = read_task(task, config, answers=rule is None)
    has_rules = rule is not None or any(row.rules for row in data.rows)
    _need_splits(data, ("train", "test") if has_rules or config.traffic is not None else SPLITS)
    sample = read_sample(config, data.rows)
    kept = [] if config.keep is None else load_keep(config.keep, config.chat)
    texts = [] if config.text is None else read_paragraphs(Path(config.text))
    if config.text is not None and not texts:
        raise InputError(f"{Path(config.text)} holds no text.")
    names, skipped = _row_names(config, has_rules)
    from rasteer.measure.guard import text_passages
    from rasteer.pipeline.compare import compare_row
    from rasteer.pipeline.inputs import Sources, encode_inputs
    from rasteer.pipeline.records import model_record, task_record

    with opened(model, config) as runner:
        inputs = encode_inputs(runner, Sources(data, kept, sample, rule, mend), config)
        human = text_passages(runner.encoder, texts)
        if texts and not human:
            raise InputError(f"{config.text} is too short to measure KL on.")
        rows = []
        for name in names:
            log.info("Running the row %s.", name)
            skip = ComparisonRow(name, "skipped", _NO_PEFT)
            rows.append(skip if name in skipped else compare_row(name, inputs, human))
        used = config.replace(k=config.sizes, gain=config.gains, bos=runner.encoder.bos).recorded()
        line = command_line("compare", [runner.name, data.name], config)
        result = Comparison(model_record(runner), task_record(data), used, line, rows)
    return result if config.output is None else result.save(config.output, force=config.force)


def _need_splits(task: Task, splits: Sequence[str]) -> None:
    for split in splits:
        if not task.split(split):
            raise InputError(
                f"{task.name} has no {split} rows, and this "
                f"comparison needs {', '.join(splits[:-1])} and test rows. "
                f'Add rows, or mark some with "split": "{split}".'
            )


def _row_names(config: CompareConfig, has_rules: bool) -> tuple[list[str], list[str]]:
    """The rows to show, and those of them that cannot run for want of peft."""
    default = RULE_ROWS if has_rules else COMPARE_ROWS if config.traffic is None else TRAFFIC_ROWS
    asked_for = [name for name in ("instruction", "prefill") if getattr(config, name)]
    names = list(dict.fromkeys(["base", *(config.rows or (*default, *asked_for))]))
    need_peft = [name for name in names if name in _PEFT_ROWS]
    if need_peft and config.rows is None and find_spec("peft") is None:
        log.warning("Skipping the rows %s. %s", ", ".join(need_peft), _NO_PEFT)
        return names, need_peft
    if need_peft:
        require("peft", "peft", "Comparing with LoRA and IA3")
    return names, []
