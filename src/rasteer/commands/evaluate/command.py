"""`rasteer evaluate`"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from rasteer.commands.evaluate.options import EvaluateConfig, ServerOptions
from rasteer.commands.evaluate.result import Evaluation, FailingReply
from rasteer.commands.evaluate.serving.address import is_url, parse_address
from rasteer.commands.shared.interface import command
from rasteer.commands.shared.opening import opened, patch_caveats
from rasteer.commands.shared.output_file import check_free, write_rows
from rasteer.commands.shared.preparing import need_rows, read_rule, read_task
from rasteer.config.base import flag_of
from rasteer.config.shared import REPLY_TOKENS, ModelOptions, TaskOptions
from rasteer.errors import InputError, log
from rasteer.patches.change import Change
from rasteer.patches.patch import Patch, as_patch
from rasteer.storage import JsonObject, expanded
from rasteer.tasks import Message, Row, Rule, Task, load_task, row_to_record
from rasteer.tasks.calls import calls_of, content_of, shown_turn
from rasteer.tasks.rules.custom import question_of
from rasteer.tasks.rules.prose import Predicate

_FAILING_SHOWN = 3
# Rows without answers are answered as they would be for a rule.
_UNJUDGED = Predicate("none", lambda output: True)


class _AnsweredRow(NamedTuple):
    """A row and its reply, or the `error` that a server gave in place of one."""

    row: Row
    turn: Message | None
    ended: bool
    correct: bool | None
    error: str | None = None


@command
def evaluate(model: Any, task: Any, config: EvaluateConfig) -> Evaluation:
    """Measure accuracy on one split of a task, by group, with or without a patch.

    `model` may also be the URL of an OpenAI-style server, such as http://localhost:8080/v1.
    With `validate`, rows need no answers: a reply is right if it ends, and passes every rule.
    With `output`, every row is written with its reply. A log without answers is then only answered.
    """
    file = None if config.output is None else expanded(config.output)
    if file:
        check_free(file, task, config.force)
    result, replies = (_served if is_url(model) else _local)(model, task, config)
    if result.match == _UNJUDGED.name:
        replies = [reply._replace(correct=None) for reply in replies]
    if file:
        write_rows(file, map(_record, replies), task, config.force)
    failing = [reply for reply in replies if reply.correct is False]
    ruled = [reply for reply in failing if reply.row.rules or config.validate]
    return replace(
        result,
        cut_off=sum(not reply.ended for reply in ruled),
        failing=list(map(_shown, ruled[:_FAILING_SHOWN])),
        examples=list(map(_shown, failing[:_FAILING_SHOWN])),
        output=file,
    )


def _served(url: str, task: Any, config: EvaluateConfig) -> tuple[Evaluation, list[_AnsweredRow]]:
    if config.patch is not None:
        raise InputError(
            "--patch cannot be applied to a server. Export the patch, serve the export, and evaluate that."
        )
    _refuse(config, ModelOptions.model_fields, "applies to a model that rasteer loads, not to a server")
    address = parse_address(url, config.api_key_env)
    rule, rows, split = _read(task, config)
    from rasteer.commands.evaluate.serving.matching import ServedOutcome
    from rasteer.commands.evaluate.serving.scoring import score_served

    model, results = score_served(address, rows, config, rule)
    for warning in rule.warnings() if rule else ():
        log.warning("%s", warning)
    replies = []
    for row, one in zip(rows, results, strict=True):
        if isinstance(one, ServedOutcome):
            turn = one.reply.redacted(address.redacted).turn
            replies.append(_AnsweredRow(row, turn, one.reply.ended, one.correct(config.match)))
        else:
            replies.append(_AnsweredRow(row, None, False, None, str(one)))
    scored = [one for one in results if isinstance(one, ServedOutcome)]
    failed = [reply for reply in replies if reply.turn is None]
    result = replace(
        _evaluation(scored, [one.row for one in scored], rule, split, config.match),
        respelled=0,
        by_tokens={"accuracy": None, "groups": {}},  # type: ignore[typeddict-item]
        group_respelled={one.row.group: 0 for one in scored},
        server=address.url,
        served_model=model and address.redacted(model),
        failed=len(failed),
        group_failed=dict(Counter(reply.row.group for reply in failed)),
        failures=dict(Counter(str(reply.error) for reply in failed).most_common()),
    )
    return result, replies


def _local(model: Any, task: Any, config: EvaluateConfig) -> tuple[Evaluation, list[_AnsweredRow]]:
    _refuse(
        config,
        ServerOptions.model_fields,
        "applies only to a server, whose URL starts with http:// or https://",
    )
    patch = None if config.patch is None else as_patch(config.patch)
    rule, rows, split = _read(task, config)
    if patch:
        _warn_of_another_split(patch, config.seed)
    from rasteer.measure.accuracy import encoding_warnings, finish_replies, score
    from rasteer.measure.examples import encode_rows
    from rasteer.measure.preview import chat_note

    with opened(model, config, patch) as runner:
        examples = encode_rows(runner.encoder, rows, config.match, True, rule, config.max_new_tokens)
        if note := chat_note(runner.encoder, rows):
            log.info("%s", note)
        with (patch.change if patch else Change()).steer(runner)():
            outcomes = score(runner, examples)
            wrong = [index for index, outcome in enumerate(outcomes) if not outcome.correct(config.match)]
            if config.output is None:
                finished = finish_replies(runner, examples, outcomes, wrong[:_FAILING_SHOWN])
            else:
                finished = finish_replies(
                    runner, examples, outcomes, wrong, config.max_new_tokens or REPLY_TOKENS
                )
        caveats = patch_caveats(runner, patch)
    for warning in encoding_warnings(examples, outcomes):
        log.warning("%s", warning)
    replies = [
        _AnsweredRow(example.row, example.parse(outcome.said), outcome.ended, outcome.correct(config.match))
        for example, outcome in zip(examples, finished, strict=True)
    ]
    return replace(_evaluation(outcomes, rows, rule, split, config.match), warnings=caveats), replies


def _read(source: Any, config: EvaluateConfig) -> tuple[Rule | None, list[Row], str]:
    """The rule, the rows to score, and their split."""
    if config.validate:
        _refuse(config, ["match"], "compares replies with answers, which --validate does without")
    rule, split = read_rule(config), config.split
    try:
        task = read_task(source, config, warn=False, answers=rule is None)
    except InputError as error:
        if rule or not (prompts := _without_answers(source, config)):
            raise
        if config.output is None:
            hint = "To get only the replies, pass -o FILE. To judge them by a rule, pass --validate."
            raise InputError(f"{error} {hint}") from error
        log.info("%s has no answers, so its replies are written, and not judged.", prompts.name)
        task, rule, split = prompts, _UNJUDGED, "all" if split == "test" else split
    if not (rule or config.output or any(row.rules for row in task.rows)):
        _refuse(config, ["max_new_tokens"], "applies only with --validate or --output")
    if split == "test" and not (task.split(split) or task.marked_splits):
        log.info("The rows are too few to split, so all are scored.")
        split = "all"
    need_rows(task, split)
    return rule, task.split(split), split


def _without_answers(source: Any, config: EvaluateConfig) -> Task | None:
    """The source's prompts, if they can be read and not one has an answer."""
    try:
        task = load_task(source, **dict(TaskOptions.of(config)), answers=False)
    except InputError:
        return None
    return None if any(row.columns.get("answer") or row.rules for row in task.rows) else task


def _evaluation(
    outcomes: Sequence[Any], rows: list[Row], rule: Rule | None, split: str, match: str
) -> Evaluation:
    from rasteer.measure.statistics import accuracy

    scores = accuracy(outcomes, [row.group for row in rows], match)
    if rule is _UNJUDGED:
        unknown = {"accuracy": math.nan, "groups": {}}
        scores |= unknown | {
            "interval": [0, 1],
            "group_intervals": {},
            "by_text": unknown,
            "by_tokens": unknown,
        }
        return Evaluation(**scores, split=split, match=rule.name)
    return Evaluation(
        **scores, split=split, match="rule" if rule else match, rule=rule.name if rule else None
    )


def _record(reply: _AnsweredRow) -> JsonObject:
    turn = reply.turn if reply.turn is None or calls_of(reply.turn) else content_of(reply.turn)
    judged = {"where": reply.row.where, "reply": turn, "ended": reply.ended, "correct": reply.correct}
    # A split that rasteer chose would be read back as the user's own.
    return (
        row_to_record(replace(reply.row, split="")) | judged | ({"error": reply.error} if reply.error else {})
    )


def _shown(reply: _AnsweredRow) -> FailingReply:
    return FailingReply(
        where=reply.row.where,
        prompt=question_of(reply.row),
        answer=shown_turn(reply.row.answer),
        reply=shown_turn(reply.turn or ""),
        ended=reply.ended,
    )


def _refuse(config: EvaluateConfig, options: Iterable[str], reason: str) -> None:
    for name in options:
        if getattr(config, name) != EvaluateConfig.model_fields[name].default:
            raise InputError(f"{flag_of(name)} {reason}.")


def _warn_of_another_split(patch: Patch, seed: int) -> None:
    made_with = patch.details.get("seed", seed)
    if made_with != seed:
        log.warning(
            "The patch was made with --seed %s. If rasteer split these rows, this split may hold rows "
            "that it was fitted on; pass the same seed.",
            made_with,
        )
