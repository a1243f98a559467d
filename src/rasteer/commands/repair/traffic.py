"""The traffic's part in `repair` and `check`: the model's replies before, and what a patch does to them."""

from collections.abc import Sequence
from dataclasses import replace

from rasteer.commands.repair.changes import rows_to_correct
from rasteer.commands.repair.result import Repair
from rasteer.errors import log
from rasteer.measure.examples import Example
from rasteer.measure.records import FollowUps
from rasteer.measure.replies import WholeReply, whole_replies
from rasteer.measure.traffic.changes import Changed, turns_if_changed, unended
from rasteer.measure.traffic.follow_ups import Rewritten, check_follow_ups
from rasteer.measure.traffic.kinds import Compared, changes_among, reply_kinds
from rasteer.measure.traffic.prompts import request, with_request
from rasteer.measure.traffic.records import WRITTEN, TrafficChanges
from rasteer.measure.traffic.replies import Answered, Traffic, answer_traffic
from rasteer.measure.traffic.sampling import TrafficSample, sample_traffic
from rasteer.methods.context import Context
from rasteer.model.chat.template import MARK
from rasteer.model.execution.generation import generate_tokens
from rasteer.model.execution.runner import Runner
from rasteer.patches.change import Change
from rasteer.scoring.by_rule import ByRule, by_rule
from rasteer.selection.copies import Copies
from rasteer.storage import cached_json
from rasteer.tasks import Prompt, Row
from rasteer.tasks.copies import near_copy_key, request_key
from rasteer.tasks.rules.base import RuleError

_WRITTEN_PROMPTS, _WRITTEN_TOKENS = 32, 16
# These replies can only warn, so their openings suffice. Reading them to the end doubles a small repair.
_COMPARED_TOKENS = 32


def read_traffic(runner: Runner, sample: TrafficSample, task: Sequence[Example], before: Change) -> Traffic:
    """Under a rule that all the task's rows share, a reply that breaks it is no reply to keep."""
    traffic = answer_traffic(runner, sample, task, before)
    if not (rule := _shared_rule(task)):
        return traffic
    try:
        breaking = [row for row in traffic.rows if row.logged.in_task and not _passes(rule, row, row.reply)]
    except RuleError as error:  # It may need columns that only the task's rows have.
        log.warning(
            "The rule cannot judge the traffic, so all its replies are to stay as they are. %s", error
        )
        return traffic
    log.info("%d traffic replies break the rule, so they guard nothing.", len(breaking))
    return traffic.with_breaking(frozenset(breaking))


def changed_traffic(
    runner: Runner, traffic: Traffic, task: Sequence[Example], before: Change, after: Change
) -> Changed:
    """A reply that broke the task's rule, and still does, has lost nothing."""
    changed, rule = Changed.of(runner, traffic, before, after), _shared_rule(task)
    replies = {
        row: new
        for row, new in changed.replies.items()
        if not (rule and row in traffic.breaking) or _passes(rule, row, new)
    }
    return replace(changed, replies=replies)


def _shared_rule(task: Sequence[Example]) -> ByRule | None:
    scorers = (example.scorer for example in reversed(task) if not example.row.rules)
    return next((scorer for scorer in scorers if isinstance(scorer, ByRule)), None)


def _passes(task_scorer: ByRule, row: Answered, reply: WholeReply) -> bool:
    as_row = Row(row.logged.prompt, "", where=row.logged.where)
    scorer = by_rule(as_row, task_scorer.rule, task_scorer.max_new_tokens)
    assert scorer
    return bool(scorer.judge(reply.text, reply.ended))


def with_changes(
    result: Repair, context: Context, test: Sequence[Example], change: Change, max_changed: float
) -> Repair:
    """The changed replies to judge: the traffic's, and those that a row's rule or answer cannot settle."""
    assert result.verdict
    learnt = context.train if result.verdict["basis"] == "dev" else context.train + context.dev
    held_out = Copies.among([*context.train, *context.dev, *test]).unseen([*context.dev, *test], learnt)
    compared = _ruled(context, [row for row in held_out if row.has_rule], change)
    if context.traffic:
        changed = changed_traffic(context.runner, context.traffic, context.train, context.earlier, change)
        seen = {request_key(row.row.prompt) for row in learnt}
        seen |= {request_key(row.logged.prompt) for row in context.traffic.guard}
        logged = [
            replace(one, trained=True) if one.after and request_key(one.prompt) in seen else one
            for one in changed.compared.values()
            # Rows under a rule have no labels, so they were not chosen for how the patch does on them.
            if not (context.has_rules and one.trained and not one.after)
        ]
        compared += [*logged, *_confirmed(context, [row for row in learnt if not row.has_rule], change)]
        follow_ups = _follow_ups(context, changed, change)
        result = replace(result, traffic=changed.figures(max_changed), follow_ups=follow_ups)
    elif not context.has_rules:
        return result
    changes = changes_among(compared, context.seed)
    return replace(result, changes=changes, review=rows_to_correct(changes))


def _follow_ups(context: Context, changed: Changed, change: Change) -> FollowUps | None:
    """These prompts are made up, so no reviewer is asked about them."""
    unseen = (one for one in changed.compared.values() if not one.trained)
    rewritten = [Rewritten(one.prompt, one.before, one.after) for one in unseen if one.after]
    logged = changed.traffic.held_out
    return check_follow_ups(context.runner, context.earlier, change, rewritten, logged, context.seed)


def _ruled(context: Context, rows: Sequence[Example], change: Change) -> list[Compared]:
    """A rule cannot tell whether a reply still says the right thing. One that still fails lost nothing."""
    encoder, compared = context.runner.encoder, []
    sides = context.base(rows), context.outcomes(change, rows, "Scoring the patched model")
    for example, old, new in zip(rows, *sides, strict=True):
        prompt, replies = example.row.prompt, [WholeReply(side.said, side.ended) for side in (old, new)]
        before, after = turns_if_changed(encoder, prompt, replies[0], replies[1], new.by_text)
        compared.append(
            Compared(
                prompt,
                example.row.where,
                before,
                after if old.by_text or new.by_text else None,
                job="",
                kind="",
                cut=unended(prompt, *replies),
                sampled=True,
                broke_rule=not old.by_text,
            )
        )
    kinds = reply_kinds([(near_copy_key(one.prompt), one.before) for one in compared])
    return [replace(one, kind=kind) for one, kind in zip(compared, kinds, strict=True)]


def _confirmed(context: Context, rows: Sequence[Example], change: Change) -> list[Compared]:
    """Trained rows that were right. One that no longer matches its answer may be right in other words."""
    encoder, match = context.runner.encoder, context.match
    sides = context.base(rows), context.outcomes(change, rows, "Scoring the patched model")
    right = [(row, old, new) for row, old, new in zip(rows, *sides, strict=True) if old.correct(match)]
    written = whole_replies(context.runner, change, [(row, new) for row, _, new in right])
    return [
        Compared(
            example.row.prompt,
            example.row.where,
            encoder.parse_reply(example.row.prompt, old.said),
            None if new.correct(match) else encoder.parse_reply(example.row.prompt, reply.text),
            job="",
            kind="replies to the task's right rows",
            trained=True,
        )
        for (example, old, new), reply in zip(right, written, strict=True)
    ]


def on_written_prompts(context: Context, change: Change, max_changed: float) -> TrafficChanges | None:
    """All that can be measured under the task's system prompt when there is no log."""
    task, runner = context.train + context.dev, context.runner
    prompts = [example.row.prompt for example in task]
    if not (written := _written_prompts(runner, prompts, context.seed)):
        return None
    sample = sample_traffic(written, WRITTEN, prompts, context.seed).all_held_out()
    sample = replace(sample, reply_tokens=_COMPARED_TOKENS, reply_limit=_COMPARED_TOKENS)
    traffic = read_traffic(runner, sample, task, context.earlier)
    return Changed.of(runner, traffic, context.earlier, change).figures(max_changed)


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
