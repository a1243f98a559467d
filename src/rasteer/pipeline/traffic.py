"""The traffic's part in `repair` and `check`: the model's replies before, and what a patch does to them."""

import json
from collections.abc import Sequence
from dataclasses import replace

from rasteer.errors import log
from rasteer.measure.examples import Example
from rasteer.measure.traffic.changes import Changed
from rasteer.measure.traffic.prompts import request, with_request
from rasteer.measure.traffic.records import WRITTEN, TrafficChanges
from rasteer.measure.traffic.replies import Answered, Traffic, answer_traffic
from rasteer.measure.traffic.sampling import TrafficSample, sample_traffic
from rasteer.measure.traffic.triggers import trigger_words
from rasteer.methods.context import Context
from rasteer.model.chat.template import MARK
from rasteer.model.execution.generation import generate_tokens
from rasteer.model.execution.runner import Runner
from rasteer.patches.change import Change
from rasteer.results.repair import Repair
from rasteer.scoring.by_rule import ByRule, by_rule
from rasteer.storage import cached_json
from rasteer.tasks import Prompt, Row
from rasteer.tasks.rules.base import RuleError

_WRITTEN_PROMPTS, _WRITTEN_TOKENS = 32, 16


def read_traffic(runner: Runner, sample: TrafficSample, task: Sequence[Example], before: Change) -> Traffic:
    """Under a rule that all the task's rows share, a reply that breaks it is no reply to keep."""
    traffic = answer_traffic(runner, sample, task, before)
    rules = [
        example.scorer for example in task if isinstance(example.scorer, ByRule) and not example.row.rules
    ]
    if not rules:
        return traffic
    try:
        breaking = [row for row in traffic.rows if row.logged.in_task and not _passes(rules[-1], row)]
    except RuleError as error:  # It may need columns that only the task's rows have.
        log.warning(
            "The rule cannot judge the traffic, so all its replies are to stay as they are. %s", error
        )
        return traffic
    log.info("%d traffic replies break the rule, and are free to change.", len(breaking))
    return traffic.with_breaking(frozenset(breaking))


def _passes(task_scorer: ByRule, row: Answered) -> bool:
    as_row = Row(row.logged.prompt, "", where=row.logged.where)
    scorer = by_rule(as_row, task_scorer.rule, task_scorer.max_new_tokens)
    assert scorer
    return bool(scorer.judge(row.reply.text, row.reply.ended))


def with_traffic(result: Repair, context: Context, change: Change, max_changed: float) -> Repair:
    """The share of replies that change, the rows to review, and the words that set the patch off."""
    if context.traffic is None:
        return result
    runner, failures = context.runner, context.wrong(context.train + context.dev)
    changed = Changed.of(runner, context.traffic, change, context.likeness(failures))
    rows = changed.for_review(runner, change)
    plain = [example for example in failures if not (example.has_rule or example.has_distractors)]
    return replace(
        result,
        traffic=changed.figures(max_changed),
        review="".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows),
        triggers=trigger_words(runner, plain, context.earlier, change) if plain else None,
    )


def on_written_prompts(context: Context, change: Change, max_changed: float) -> TrafficChanges | None:
    """All that can be measured under the task's system prompt when there is no log."""
    task, runner = context.train + context.dev, context.runner
    prompts = [example.row.prompt for example in task]
    if not (written := _written_prompts(runner, prompts, context.seed)):
        return None
    sample = sample_traffic(written, WRITTEN, prompts, context.seed).all_held_out()
    traffic = read_traffic(runner, sample, task, context.earlier)
    return Changed.of(runner, traffic, change, {}).figures(max_changed)


def _written_prompts(runner: Runner, task: Sequence[Prompt], seed: int) -> list[tuple[Prompt, str]]:
    """Each continues the first word of a task's request, so that the model writes as its users do."""
    chats = [prompt for prompt in task if prompt.wants_whole_reply and request(prompt).strip()]
    if not chats:
        return []
    encoder, asked = runner.encoder, [chats[index % len(chats)] for index in range(_WRITTEN_PROMPTS)]
    starts = [request(prompt).split()[0][:20] for prompt in asked]
    openings = [
        encoder.encode(encoder.render(with_request(prompt, MARK)).partition(MARK)[0] + start, templated=True)
        for prompt, start in zip(asked, starts, strict=True)
    ]

    def build() -> list[str]:
        written = generate_tokens(
            runner, openings, _WRITTEN_TOKENS, temperature=1.0, seed=seed, label="Writing prompts"
        )
        pairs = zip(openings, written, strict=True)
        return [encoder.continuation(opening, rest.tokens) for opening, rest in pairs]

    rests = cached_json("written prompts", (runner.key, openings, seed), build)
    return [
        (with_request(prompt, start + rest.partition("\n")[0]), f"written prompt {number}")
        for number, (prompt, start, rest) in enumerate(zip(asked, starts, rests, strict=True), 1)
    ]
