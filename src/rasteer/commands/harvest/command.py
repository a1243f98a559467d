"""`rasteer harvest`"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rasteer.commands.harvest.options import HarvestConfig
from rasteer.commands.harvest.result import Harvest
from rasteer.commands.shared.interface import command
from rasteer.commands.shared.opening import opened
from rasteer.commands.shared.output_file import check_free, write_rows
from rasteer.commands.shared.prompts import as_prompt
from rasteer.errors import InputError, log
from rasteer.storage import expanded
from rasteer.tasks import SYSTEM_ROLES, Prompt, Row, load_rule, load_task
from rasteer.tasks.rules.choosing import RuleSpec, load_mender


@command
def harvest(
    model: Any, prompts: Any, validate: RuleSpec | Sequence[RuleSpec], config: HarvestConfig
) -> Harvest:
    """Turn prompts and a rule for good outputs into task rows.

    `prompts` is a file, a list of strings, or anything that can be a task. `validate` is a rule, or
    several. A failing output gets the least edit that passes and keeps what it says, or no row.
    """
    file = None if config.output is None else expanded(config.output)
    if file:
        check_free(file, prompts, config.force)
    rule, mender = load_rule(validate, config.rule_timeout), load_mender(config.mend, config.rule_timeout)
    rows = _distinct(load_task(prompts, column=config.column, answers=False).rows, config.chat, config.system)
    from rasteer.commands.harvest.harvester import gather
    from rasteer.commands.harvest.writing import Writer

    with opened(model, config) as runner:
        writer = Writer(runner, rule, config.max_new_tokens, config.seed)
        result = gather(writer, rows, mender, config.samples, config.temperature)
    _advise(result)
    if file is None or not result.rows:
        return result
    write_rows(file, result.rows, prompts, config.force)
    return replace(result, output=file)


def _distinct(read: Sequence[Row], chat: bool, system: str | None) -> list[Row]:
    """Each distinct prompt once, since a second copy would get the same output."""
    distinct: dict[str, Row] = {}
    for row in read:
        asked = _asked(row, chat, system)
        distinct.setdefault(asked.key, replace(row, prompt=asked))
    repeats = len(read) - len(distinct)
    skipped = f", and skipped {repeats:,} repeats" if repeats else ""
    log.info("Read %s prompts%s.", f"{len(distinct):,}", skipped)
    return list(distinct.values())


def _asked(row: Row, chat: bool, system: str | None) -> Prompt:
    prompt = row.prompt
    if not prompt.messages:
        return as_prompt(prompt.text, chat, system)
    if not system:
        return prompt
    if prompt.messages[0]["role"] in SYSTEM_ROLES:
        raise InputError(f"{row.where} has a system turn of its own, so --system cannot add one.")
    return replace(prompt, messages=({"role": "system", "content": system}, *prompt.messages))


def _advise(result: Harvest) -> None:
    if not result.failing:
        log.warning("Every output passes the rule, so there is nothing to repair. Try harder prompts.")
    if not result.rows:
        log.warning("There are no rows, so no file is written.")
