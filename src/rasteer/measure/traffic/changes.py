"""Which of the traffic's replies a patch changes, and which rows its user should review."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from rasteer.config.traffic import TRAFFIC
from rasteer.measure.guard import Passage, hash_passages
from rasteer.measure.replies import WholeReply, greedy_replies
from rasteer.measure.statistics import interval
from rasteer.measure.traffic.prompts import instructions, request
from rasteer.measure.traffic.records import ChangedReply, SystemChanges, TrafficChanges
from rasteer.measure.traffic.replies import Answered, Traffic, is_suspect
from rasteer.measure.traffic.sampling import POOLED
from rasteer.model.execution.batching import Batch
from rasteer.model.execution.runner import Runner
from rasteer.model.execution.vocabulary import reduce_logits
from rasteer.patches.change import Intervention
from rasteer.storage import cached_json
from rasteer.tasks import Row, row_to_record

_SHOWN_CHARACTERS = 400


def departs(runner: Runner, passages: Sequence[Passage], change: Intervention) -> list[bool]:
    """Whether greedy decoding would leave each passage. One pass tells, where decoding would take many."""
    ends = runner.encoder.ends

    def greedy(logits: Tensor, _: slice) -> list[Tensor]:
        return [logits.argmax(-1).masked_fill(~logits.amax(-1).isfinite(), -1)]

    def work(batch_passages: list[Passage], batch: Batch) -> list[bool]:
        tokens = reduce_logits(runner.anatomy, runner.hidden(batch), greedy)[0].tolist()
        return [
            any(
                tokens[slot] != due and not (due in ends and tokens[slot] in ends)
                for slot, due in zip(slots, passage.tokens[passage.start :], strict=True)
            )
            for passage, slots in zip(batch_passages, batch.slots, strict=True)
        ]

    def build() -> list[bool]:
        with change.steer(runner)(), runner.reusing_prefix((runner.key, change.id)):
            return runner.map(passages, Passage.spans, work, "Looking for changed replies")

    return cached_json("departures", (runner.key, hash_passages(passages), change.id), build)


@dataclass(frozen=True)
class Changed:
    """`replies` holds the new reply of each row whose reply changed. `likeness` is to the failures."""

    traffic: Traffic
    replies: dict[Answered, WholeReply]
    likeness: Mapping[Answered, float]

    @classmethod
    def of(
        cls, runner: Runner, traffic: Traffic, change: Intervention, likeness: Mapping[Answered, float]
    ) -> "Changed":
        """Held-out rows are measured. Of the others, only those that may be worth a review are tried."""
        likeliest = sorted(likeness, key=lambda row: -likeness[row])[: 2 * TRAFFIC.review_rows]
        rows = [row for row in dict.fromkeys(traffic.held_out + likeliest) if row not in traffic.breaking]
        departures = departs(runner, [row.passage for row in rows], change)
        rows = [row for row, departure in zip(rows, departures, strict=True) if departure]
        written = greedy_replies(runner, change, [row.context for row in rows], traffic.length)
        # Other tokens may spell the same text.
        replies = {row: new for row, new in zip(rows, written, strict=True) if new.shown != row.reply.shown}
        return cls(traffic, replies, likeness)

    def looks_like_failures(self, row: Answered) -> bool:
        return is_suspect(self.likeness.get(row, 0))

    def figures(self, max_changed: float) -> TrafficChanges:
        sample, held_out = self.traffic.sample, self.traffic.held_out
        return {
            "source": sample.source,
            "prompts": sample.total,
            "guard_rows": len(self.traffic.guard),
            "suspects": sum(map(is_suspect, self.likeness.values())),
            "tokens": self.traffic.length,
            "task_systems": sample.task_systems,
            "rows": len(held_out),
            "changed": sum(row in self.replies for row in held_out),
            "max_changed": max_changed,
            "systems": [self._system(name, rows) for name, rows in _by_system(held_out).items()],
            "examples": self._examples(),
        }

    def _system(self, name: str, rows: list[Answered]) -> SystemChanges:
        changed = [row for row in rows if row in self.replies]
        text = instructions(rows[0].logged.prompt) or "(no system prompt)"
        return {
            "system": "(other system prompts)" if name == POOLED else text[:_SHOWN_CHARACTERS],
            "in_task": rows[0].logged.in_task,
            "rows": len(rows),
            "changed": len(changed),
            "like_failures": sum(map(self.looks_like_failures, changed)),
            "share_of_log": sum(row.logged.copies for row in changed)
            / sum(row.logged.copies for row in rows),
            "interval": interval(len(changed), len(rows)),
        }

    def _examples(self) -> list[ChangedReply]:
        """Changes to prompts unlike the failures are the likeliest harm, so they come first."""
        rows = sorted(self.replies, key=lambda row: self.likeness.get(row, 0))
        unlike = [row for row in rows if not self.looks_like_failures(row)]
        like = rows[len(unlike) :][::-1][
            : max(TRAFFIC.shown_changes // 3, TRAFFIC.shown_changes - len(unlike))
        ]
        return [
            {
                "prompt": request(row.logged.prompt)[-_SHOWN_CHARACTERS:],
                "where": row.logged.where,
                "before": row.reply.shown[:_SHOWN_CHARACTERS],
                "after": self.replies[row].shown[:_SHOWN_CHARACTERS],
                "like_failures": self.looks_like_failures(row),
            }
            for row in unlike[: TRAFFIC.shown_changes - len(like)] + like
        ]

    def for_review(self, runner: Runner, change: Intervention) -> list[dict[str, object]]:
        """Task rows that end with the patched model's reply, the likeliest to have the same bug first."""

        def suspicion(row: Answered) -> float:
            # A changed reply counts as much as standing out does.
            return self.likeness.get(row, 0) + TRAFFIC.suspect_deviations * (row in self.replies)

        ranked = sorted({**self.likeness, **self.replies}, key=suspicion, reverse=True)
        rows, breaking = [*self.traffic.breaking, *ranked][: TRAFFIC.review_rows], set(self.traffic.breaking)
        replies = {row: self.replies.get(row, row.reply) for row in rows}
        unknown = [row for row in rows if row in breaking or _is_cut_off(row, replies[row])]
        room = max(TRAFFIC.review_tokens, self.traffic.length)
        replies |= zip(
            unknown, greedy_replies(runner, change, [row.context for row in unknown], room), strict=True
        )
        # As a task row, a reply that was cut off would teach the model to stop there.
        usable = (row for row in rows if replies[row].text.strip() and not _is_cut_off(row, replies[row]))
        return [_task_row(row, replies[row].text) for row in usable]


def _is_cut_off(row: Answered, reply: WholeReply) -> bool:
    return row.logged.prompt.wants_whole_reply and not reply.ended


def _task_row(row: Answered, reply: str) -> dict[str, object]:
    prompt = row.logged.prompt
    if not prompt.wants_whole_reply:
        return row_to_record(Row(prompt, reply, group="", split="")) | {"before": row.reply.text}
    record = row_to_record(Row(prompt, "", group="", split=""))
    record["messages"].append({"role": "assistant", "content": reply})
    return record | {"before": row.reply.shown}


def _by_system(rows: Sequence[Answered]) -> dict[str, list[Answered]]:
    """The task's system prompts come first. Rare ones are pooled, since one row of two says little."""
    counts, groups = Counter(row.logged.system for row in rows), dict[str, list[Answered]]()
    for row in sorted(rows, key=lambda row: (not row.logged.in_task, -counts[row.logged.system])):
        is_rare = counts[row.logged.system] < TRAFFIC.fewest_system_rows
        name = row.logged.system if not is_rare else "task" if row.logged.in_task else POOLED
        groups.setdefault(name, []).append(row)
    return groups
