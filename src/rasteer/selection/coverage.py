"""What a task's rows, and the log beside them, cannot show about a patch's harm."""

from collections import Counter

from rasteer.config.selection import SELECTION
from rasteer.measure.records import Coverage
from rasteer.measure.traffic.prompts import TaskSystems, job_key
from rasteer.measure.traffic.replies import Traffic
from rasteer.methods.context import Context
from rasteer.tasks.copies import request_key


def coverage_of(context: Context, new_task: bool) -> Coverage:
    coverage = Coverage(one_answer=has_one_answer(context) and not context.has_rules, new_task=new_task)
    if (start := _untried_reply(context)) is not None:
        coverage["untried"] = start
    if context.traffic and (counts := _minor_job_rows(context, context.traffic)):
        coverage["minor_job_rows"] = min(counts)
    return coverage


def has_one_answer(context: Context) -> bool:
    return len({example.label for example in context.train + context.dev}) == 1


def _untried_reply(context: Context) -> str | None:
    """The start of a common wrong chat reply that is no right row's answer."""
    chats = [row for row in context.train + context.dev if row.is_whole_reply and not row.has_rule]
    pairs = list(zip(chats, context.base(chats), strict=True))
    answers = {row.answer.text.strip() for row, outcome in pairs if outcome.correct(context.match)}
    wrong = Counter(outcome.said.strip() for _, outcome in pairs if not outcome.correct(context.match))
    for start, count in wrong.most_common():
        is_common = count >= max(SELECTION.fewest_rows_lost, SELECTION.largest_group_loss * wrong.total())
        if is_common and not any(answer.startswith(start) for answer in answers):
            return start
    return None


def _minor_job_rows(context: Context, traffic: Traffic) -> list[int]:
    """How many prompts are held out of each job that has a failing row, but too few rows to be the task's."""
    rows, logged = context.train + context.dev, [row.logged.prompt for row in traffic.held_out]
    main = TaskSystems([example.row.prompt for example in rows], [row.logged.prompt for row in traffic.rows])
    failing = {job_key(example.row.prompt): example.row.prompt for example in context.wrong(rows)}
    jobs = [TaskSystems([prompt], logged) for prompt in failing.values() if not main.key(prompt)[1]]
    return [len({request_key(prompt) for prompt in logged if job.key(prompt)[1]}) for job in jobs]
