"""The model's own replies to the traffic, which a repair must keep."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rasteer.config.traffic import TRAFFIC
from rasteer.errors import InputError, log
from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage, reply_passage
from rasteer.measure.replies import WholeReply, greedy_replies
from rasteer.measure.traffic.likeness import Template, likeness, prompt_features
from rasteer.measure.traffic.sampling import Logged, Sample
from rasteer.model.chat.encoding import Encoder, Tokens
from rasteer.model.execution.runner import Runner
from rasteer.patches.change import Change
from rasteer.scoring.by_rule import ByRule

# Fewer prompts than this have no median and spread to speak of, so none stands out.
_FEWEST_TYPICAL = 10


@dataclass(frozen=True, eq=False)
class Answered:
    """`passage` is the prompt, and the reply with its end of turn if it ended."""

    logged: Logged
    passage: Passage
    reply: WholeReply

    @property
    def context(self) -> Tokens:
        return self.passage.tokens[: self.passage.start]


@dataclass(frozen=True, eq=False)
class Traffic:
    """`rows` leaves out the task's own prompts. Replies have at most `length` tokens.

    `drawn` and `nearest` are the two parts of the sample with the task's train rows still in them, so that
    a run with more failures finds its work in the cache. `breaking` are replies that a rule rejects.
    """

    sample: Sample
    rows: list[Answered]
    drawn: list[Answered]
    nearest: list[Answered]
    length: int
    breaking: Sequence[Answered] = ()
    _likeness: dict[tuple, dict[Answered, float]] = field(default_factory=dict, init=False)

    def without(self, breaking: Sequence[Answered]) -> "Traffic":
        def kept(rows: list[Answered]) -> list[Answered]:
            return [row for row in rows if row not in breaking]

        return Traffic(
            self.sample, kept(self.rows), kept(self.drawn), kept(self.nearest), self.length, breaking
        )

    @property
    def guard(self) -> list[Answered]:
        return [row for row in self.rows if not row.logged.held_out]

    @property
    def held_out(self) -> list[Answered]:
        return [row for row in self.rows if row.logged.held_out]

    def likeness(self, runner: Runner, failures: Sequence[Example]) -> dict[Answered, float]:
        """For the rows under the task's system prompt. Held-out rows are scored, and play no other part."""
        prompts = [failure.context for failure in failures if not failure.has_rule]
        key = runner.key, *prompts
        if key not in self._likeness:
            self._likeness[key] = self._scored(runner, prompts)
        return self._likeness[key]

    def _scored(self, runner: Runner, failures: list[Tokens]) -> dict[Answered, float]:
        blocks = [[row for row in block if row.logged.in_task] for block in (self.drawn, self.nearest)]
        rows, usable = [row for block in blocks for row in block], set(self.rows)
        # `check` trains nothing, so there the held-out rows can be the sample.
        typical = {row for row in self.guard or self.rows if not row.logged.near}
        is_typical = torch.tensor([row in typical for row in rows])
        if not failures or is_typical.sum() < _FEWEST_TYPICAL:
            return {row: 0.0 for row in rows if row in usable}
        template = Template.of([row.context for row in blocks[0]])

        def features(prompts: list[Tokens]) -> Tensor:
            return prompt_features(runner, prompts, template)

        traffic = torch.cat([features([row.context for row in block]) for block in blocks])
        scores = likeness(traffic, is_typical, features(failures)).tolist()
        return {row: score for row, score in zip(rows, scores, strict=True) if row in usable}


def is_suspect(score: float) -> bool:
    """Whether a prompt of this likeness is taken for another case of the bug."""
    return score > TRAFFIC.suspect_deviations


def answer_traffic(runner: Runner, sample: Sample, task: Sequence[Example], change: Change) -> Traffic:
    """Under `change`, which is that of an earlier repair."""
    length, contexts = _reply_length(task), _contexts(runner.encoder, sample)
    tested, blocks = {example.row.prompt.loose_key for example in task if example.row.split == "test"}, []
    for near in (False, True):
        rows = [row for row in sample.rows if row.near == near and row.key in contexts]
        prompts = [contexts[row.key] for row in rows]
        replies = greedy_replies(runner, change, prompts, length, "Answering the traffic")
        passages = (
            reply_passage(runner.encoder, prompt, reply.tokens, reply.ended)
            for prompt, reply in zip(prompts, replies, strict=True)
        )
        blocks.append([row for row in map(Answered, rows, passages, replies) if row.logged.key not in tested])
    labelled = {example.row.prompt.loose_key for example in task}
    unlabelled = [row for block in blocks for row in block if row.logged.key not in labelled]
    return Traffic(sample, unlabelled, blocks[0], blocks[1], length)


def _reply_length(task: Sequence[Example]) -> int:
    """Raw text never ends, so it is followed as far as the task's longest answer.

    That is rounded up to a power of two, so that a few more rows seldom change it and miss the cache.
    """
    if rooms := [example.scorer.max_new_tokens for example in task if isinstance(example.scorer, ByRule)]:
        return max(rooms)
    longest = max((len(example.answer.tokens) for example in task), default=TRAFFIC.reply_tokens)
    is_raw = not any(example.answer.ends_turn for example in task)
    return max(1 << (longest - 1).bit_length(), 1 if is_raw else TRAFFIC.reply_tokens)


def _contexts(encoder: Encoder, sample: Sample) -> dict[str, Tokens]:
    """A log may hold a few prompts that are too long, or that the template refuses. Those are left out."""
    contexts, errors = {}, []
    for row in sample.rows:
        try:
            contexts[row.key] = encoder.prompt_tokens(row.prompt, row.where)
        except InputError as error:
            errors.append(error)
    if len(errors) > len(contexts):
        raise errors[0]
    if errors:
        log.warning("%d traffic prompts are left out. The first: %s", len(errors), errors[0])
    return contexts
