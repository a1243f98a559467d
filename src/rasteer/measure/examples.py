"""Task rows as tokens."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from rasteer.errors import InputError
from rasteer.model.chat.encoding import Encoder, Reply, Tokens
from rasteer.model.execution.batching import Span
from rasteer.scoring.base import Scorer
from rasteer.scoring.by_rule import ByRule, by_rule
from rasteer.scoring.calls import SameCalls
from rasteer.scoring.choosing import MATCHES, any_of, check_match
from rasteer.scoring.exact import kind_of
from rasteer.storage import digest
from rasteer.tasks import Message, Prompt, Row, Rule
from rasteer.tasks.calls import calls_of, shown_turn, turn_of


class Ending(NamedTuple):
    """What may not follow an answer: a character of the same `kind`, or one of `tokens`."""

    kind: str
    tokens: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Option:
    """An answer or a distractor. With an `ending`, the token after it is scored too.

    If it `ends_turn`, it is a whole reply, and the last of its `tokens` is the end of turn.
    """

    text: str
    tokens: Tokens
    ending: Ending | None
    ends_turn: bool = False


@dataclass(frozen=True, slots=True)
class Example:
    """`options` holds the answer, and then any distractors. They are trained on, and `scorer` judges.

    `parse` reads a text that the model wrote after the context as a turn.
    """

    row: Row
    context: Tokens
    options: tuple[Option, ...]
    scorer: Scorer
    parse: Callable[[str], Message] = field(default=turn_of, repr=False, compare=False)

    def shown(self, text: str) -> str:
        """A reply for people to read, with its calls as `f(a=1)`."""
        return shown_turn(turn) if calls_of(turn := self.parse(text)) else text

    @property
    def answer(self) -> Option:
        return self.options[0]

    @property
    def has_distractors(self) -> bool:
        return len(self.options) > 1

    @property
    def has_rule(self) -> bool:
        return isinstance(self.scorer, ByRule)

    @property
    def is_whole_reply(self) -> bool:
        return self.answer.ends_turn if self.answer.tokens else self.row.prompt.wants_whole_reply

    @property
    def label(self) -> str:
        """Equal for answers that one reply would satisfy."""
        return self.scorer.label(self.answer.text)

    def spans(self) -> list[Span]:
        start = len(self.context) - 1
        return [Span(self.context + (o.tokens if o.ending else o.tokens[:-1]), start) for o in self.options]


def encode_rows(
    encoder: Encoder,
    rows: Sequence[Row],
    match: str = "text",
    whole_task: bool = True,
    rule: Rule | None = None,
    max_new_tokens: int | None = None,
) -> list[Example]:
    """Refuses, by name, a row that is too long for the model, and a `whole_task` that defies `match`.

    With a `rule`, or rules of its own, a row is judged by those alone. If it has no answer, it has no tokens
    to train on.
    """
    parse = encoder.parser.turn
    examples = [_encode(encoder, row, match, by_rule(row, rule, max_new_tokens, parse)) for row in rows]
    if whole_task and (answered := [example for example in examples if not example.has_rule]):
        check_match(match, [example.row for example in answered])
    return examples


def begun(prompt: Prompt) -> Prompt:
    """With the assistant's turn begun, so that no rule judges what the template puts before a reply."""
    if not prompt.wants_whole_reply:
        return prompt
    return replace(prompt, messages=(*prompt.messages, {"role": "assistant", "content": ""}))


def reply_context(encoder: Encoder, row: Row) -> Tokens:
    """The tokens after which a reply that a rule judges is generated."""
    return encoder.prompt_tokens(begun(row.prompt), row.where)


def hash_examples(examples: Sequence[Example]) -> str:
    return digest(
        [
            digest(e.context, [(o.tokens, o.ends_turn) for o in e.options], repr(e.scorer), e.row.group)
            for e in examples
        ]
    )


def _encode(encoder: Encoder, row: Row, match: str, ruled: ByRule | None) -> Example:
    may_call = row.prompt.tools or any(map(calls_of, (row.answer, *row.alternatives)))
    parse = partial(encoder.parser.turn, tools=row.prompt.tools) if may_call else turn_of
    if ruled and not row.answer:
        return Example(row, reply_context(encoder, row), (Option("", (), None),), ruled, parse)
    replies = [
        encoder.reply(row.prompt, option, row.where, MATCHES[match].whole)
        for option in (row.answer, *row.distractors)
    ]
    ends = ["" if reply.end is None else encoder.decode([reply.end]) for reply in replies]
    texts = [reply.text + end for reply, end in zip(replies, ends, strict=True)]
    context, tokens = encoder.split(row.prompt, texts, row.where)
    if tokens[0] in tokens[1:]:
        raise InputError(f"{row.where}: the answer and a distractor are the same tokens for this model.")
    if len(texts) == 1:
        kind = kind_of(texts[0][-1:]) if tokens[0][-1] not in encoder.ends else ""
        endings = [Ending(kind) if kind else None]
    else:
        ordered = sorted(texts)
        endings = [_ending(encoder, text, ordered) for text in texts]
    fields = zip((reply.text for reply in replies), tokens, endings, map(bool, ends), strict=True)
    others = [encoder.reply(row.prompt, one, row.where, MATCHES[match].whole) for one in row.alternatives]
    answers = zip((row.answer, *row.alternatives), (replies[0], *others), strict=True)
    scorer = ruled or any_of(*(_scorer(row, *answer, match, parse) for answer in answers))
    return Example(row, context, tuple(Option(*option) for option in fields), scorer, parse)


def _scorer(
    row: Row, answer: str | Message, reply: Reply, match: str, parse: Callable[[str], Message]
) -> Scorer:
    whole = reply.end is not None
    by_text = MATCHES[match].scorer(reply.text, whole)
    # The answer is read back as a reply would be, since a template may write 7 and "7" alike.
    if isinstance(answer, str) or not calls_of(turn := parse(reply.text)):
        return by_text
    return any_of(SameCalls(turn, row.prompt.tools, reply.text, whole, parse), by_text)


def _ending(encoder: Encoder, text: str, ordered: list[str]) -> Ending | None:
    """A candidate that is a prefix of another pays for not running on, or the shorter would always win."""
    later = (ordered[index] for index in range(bisect_right(ordered, text), len(ordered)))
    rests = [other[len(text) :] for other in takewhile(lambda other: other.startswith(text), later)]
    if not rests:
        return None
    firsts = {token for rest in rests for token in encoder.after_break(rest)[:1]}
    return Ending(kind_of(text[-1:]), tuple(sorted(firsts)))
