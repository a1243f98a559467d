"""Task rows as tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from rasteer.errors import InputError
from rasteer.measure.running_on import Ending, kind_of
from rasteer.model.batching import Span
from rasteer.model.encoding import Encoder, Tokens
from rasteer.storage import digest
from rasteer.tasks import Row


@dataclass(frozen=True, slots=True)
class Option:
    """An answer or a distractor. With an `ending`, the token after it is scored too."""

    text: str
    tokens: Tokens
    ending: Ending | None


@dataclass(frozen=True, slots=True)
class Example:
    """`options` holds the answer, and then any distractors."""

    row: Row
    context: Tokens
    options: tuple[Option, ...]

    @property
    def answer(self) -> Option:
        return self.options[0]

    @property
    def has_distractors(self) -> bool:
        return len(self.options) > 1

    def spans(self) -> list[Span]:
        start = len(self.context) - 1
        return [Span(self.context + (o.tokens if o.ending else o.tokens[:-1]), start) for o in self.options]


def encode_rows(encoder: Encoder, rows: Sequence[Row]) -> list[Example]:
    """Refuses, by name, a row that is too long for the model."""
    return [_encode(encoder, row) for row in rows]


def hash_examples(examples: Sequence[Example]) -> str:
    return digest([digest(e.context, [o.tokens for o in e.options], e.row.group) for e in examples])


def _encode(encoder: Encoder, row: Row) -> Example:
    texts = [encoder._answer_text(row.prompt, answer, row.where) for answer in (row.answer, *row.distractors)]
    context, tokens = encoder.split(row.prompt, texts, row.where)
    if tokens[0] in tokens[1:]:
        raise InputError(f"{row.where}: the answer and a distractor are the same tokens for this model.")
    if len(texts) == 1:
        kind = kind_of(texts[0][-1:]) if tokens[0][-1] not in encoder.ends else ""
        return Example(row, context, (Option(texts[0], tokens[0], Ending(kind) if kind else None),))
    pairs = zip(texts, tokens, strict=True)
    return Example(
        row, context, tuple(Option(text, own, _ending(encoder, text, texts)) for text, own in pairs)
    )


def _ending(encoder: Encoder, text: str, texts: list[str]) -> Ending | None:
    """A candidate that is a prefix of another pays for not running on, or the shorter would always win."""
    rests = [other[len(text) :] for other in texts if other != text and other.startswith(text)]
    if not rests:
        return None
    firsts = {token for rest in rests for token in encoder.after_break(rest)[:1]}
    return Ending(kind_of(text[-1:]), tuple(sorted(firsts)))
