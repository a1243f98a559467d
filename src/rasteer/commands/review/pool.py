"""The prompts of a log that the model has answered so far, and what predicts which replies are wrong."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from rasteer.commands.review.log_index import LogEntry
from rasteer.commands.review.options import REVIEW
from rasteer.config.traffic import TRAFFIC
from rasteer.measure.guard import Passage, reply_passage
from rasteer.measure.replies import WholeReply, greedy_replies
from rasteer.measure.traffic.features import Features, features_of, signs_of_error
from rasteer.measure.traffic.prediction import Predictor
from rasteer.measure.traffic.replies import read_to_end, usable_contexts
from rasteer.model.execution.runner import Runner
from rasteer.patches.change import Change
from rasteer.scoring.by_rule import by_rule
from rasteer.tasks import Message, Prompt, Row, Rule


@dataclass(frozen=True, eq=False)
class Replied:
    """A chat reply is `cut` if it had not ended. `signs` say in words what looks amiss in it."""

    entry: LogEntry
    passage: Passage
    turn: Message
    cut: bool
    signs: list[str]
    features: Features

    @property
    def prompt(self) -> Prompt:
        return self.entry.prompt


@dataclass(frozen=True)
class Pool:
    """It never changes, so one thread may choose questions while another makes the next pool."""

    rows: tuple[Replied, ...] = ()

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {row.prompt.loose_key: number for number, row in enumerate(self.rows)}

    @cached_property
    def predictor(self) -> Predictor:
        replies = [(row.prompt, row.turn) for row in self.rows]
        return Predictor(replies, [row.features for row in self.rows], [bool(row.signs) for row in self.rows])


@dataclass(frozen=True)
class Replier:
    """The model under review, with any patch. `limit` is the most tokens of a reply that is shown."""

    runner: Runner
    change: Change = field(default_factory=Change)
    rule: Rule | None = None
    limit: int = TRAFFIC.reply_limit

    def room(self, prompt: Prompt) -> int:
        """As long as `repair` first writes them, so that it finds them in the cache."""
        return min(self.limit, TRAFFIC.reply_tokens if prompt.messages else REVIEW.raw_tokens)

    def answer(self, entries: Sequence[LogEntry]) -> list[Replied]:
        """A prompt that is too long, or that the template refuses, is left out."""
        logged = [(entry.prompt, entry.where) for entry in entries]
        contexts = usable_contexts(self.runner.encoder, logged, REVIEW.first_rows // 2)
        by_room = defaultdict(list)
        for entry, context in zip(entries, contexts, strict=True):
            if context:
                by_room[self.room(entry.prompt)].append((entry, context))
        return [row for room in sorted(by_room) for row in self._answered(by_room[room], room)]

    def finished(self, row: Replied) -> Replied:
        """Nobody can judge half a reply."""
        if not row.cut or len(row.passage) >= self.limit:
            return row
        tokens, start = row.passage.tokens, row.passage.start
        begun = WholeReply("", False, tokens[start:])
        (whole,) = read_to_end(self.runner, self.change, [row.prompt], [tokens[:start]], [begun], self.limit)
        return replace(row, turn=self.runner.encoder.parse_reply(row.prompt, whole.text), cut=not whole.ended)

    def _answered(self, group: list[tuple[LogEntry, tuple[int, ...]]], room: int) -> list[Replied]:
        encoder, contexts = self.runner.encoder, [context for _, context in group]
        replies = greedy_replies(self.runner, self.change, contexts, room, "Answering the log")
        passages = [
            reply_passage(encoder, context, reply.tokens, reply.ended)
            for context, reply in zip(contexts, replies, strict=True)
        ]
        prompts = [entry.prompt for entry, _ in group]
        features = features_of(self.runner, self.change, list(zip(prompts, passages, strict=True)))
        rows = []
        for (entry, _), reply, passage, read in zip(group, replies, passages, features, strict=True):
            turn = encoder.parse_reply(entry.prompt, reply.text)
            cut = bool(entry.prompt.messages) and not reply.ended
            signs = signs_of_error(entry.prompt, turn)
            if self._breaks_rule(entry, reply):
                signs.append("the reply breaks the rule")
            rows.append(Replied(entry, passage, turn, cut, signs, read))
        return rows

    def _breaks_rule(self, entry: LogEntry, reply: WholeReply) -> bool:
        row = Row(entry.prompt, "", where=entry.where)
        scorer = by_rule(row, self.rule, self.limit, self.runner.encoder.parser.turn)
        return scorer is not None and scorer.judge(reply.text, reply.ended) is False
