"""How a model fails, from its whole replies: the kinds of failure, and which labels it confuses.

No model runs here.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from rasteer.diagnosis.failures.suspects import Labelled, find_suspects
from rasteer.diagnosis.records import Confusion, FailureKind, Failures, Sample, beginning, prompt_end
from rasteer.measure.examples import Example

_SAMPLES = 3
_SHOWN_CHARACTERS = 400
_MOST_LABELS = 200
_LONGEST_LABEL = 80


class ScoredReply(NamedTuple):
    """What the model wrote after the prompt, whether it then `ended`, and whether it scored `correct`."""

    text: str
    ended: bool
    correct: bool


class _Call(NamedTuple):
    """A JSON object or list, and the text around it, such as a template's tool-call markup."""

    before: str
    value: Any
    after: str


def find_failures(
    examples: Sequence[Example], replies: Sequence[ScoredReply], others: Sequence[Example] = ()
) -> Failures:
    """`others` are further rows of the task, without replies. They help to know its labels."""
    known = [*examples, *others]
    answers = _Answers([example.answer.text for example in known])
    pairs = list(zip(examples, replies, strict=True))
    by_kind = defaultdict(list)
    for example, reply in pairs:
        if not reply.correct:
            by_kind[answers.kind(example.answer.text, reply)].append(_sample(example, reply))
    kinds = [FailureKind(kind, len(samples), _varied(samples)) for kind, samples in by_kind.items()]
    kinds.sort(key=lambda kind: -kind.rows)
    right = [answers.label(example.answer.text) for example in known]
    said = [label if r.correct else answers.label(r.text) for r, label in zip(replies, right, strict=False)]
    confusion = _confusion(answers.labels, right[: len(said)], said) if answers.labels else None
    rows = [Labelled(*fields) for fields in zip(known, right, said + [None] * len(others), strict=True)]
    failing = sum(kind.rows for kind in kinds)
    return Failures(len(pairs), failing, kinds, confusion, find_suspects(rows, len(examples)))


class _Answers:
    """A task's answers. Their `labels` are the answers themselves, or else a call's name, or else none."""

    def __init__(self, texts: list[str]) -> None:
        calls = [call for text in texts if (call := _parse(text))]
        self._are_calls = len(calls) > len(texts) / 2
        self._key: str | None = None
        names = [text.strip() for text in texts]
        if self._are_calls:
            names = [call.before for call in calls]
            if not _are_labels(names):
                self._key, names = _naming_field([call.value for call in calls])
        self.labels = sorted(set(names) - {""}) if _are_labels(names) else []

    def label(self, text: str) -> str | None:
        """The label that a text gives: a call's name, or the longest label that it starts with."""
        if not self._are_calls:
            begun = (label for label in self.labels if _starts_with(text.strip(), label))
            return max(begun, key=len, default=None)
        name = self._name(call) if (call := _parse(text)) else None
        return name if name in self.labels else None

    def _name(self, call: _Call) -> str | None:
        return call.before if self._key is None else _field(call.value, self._key)

    def kind(self, answer: str, reply: ScoredReply) -> str:
        if self._are_calls and (call := _parse(answer)):
            return self._kind_of_call(call, reply)
        right, text = answer.strip(), reply.text.strip()
        if self.label(text) not in (None, right):
            return "wrong label"
        if _starts_with(text, right):
            return "ran on" if text != right else "wrong format"
        letters = [re.sub(r"\W+", "", wording).casefold() for wording in (right, text)]
        return "wrong format" if self.labels or (letters[0] and letters[0] == letters[1]) else "other"

    def _kind_of_call(self, right: _Call, reply: ScoredReply) -> str:
        said = _parse(reply.text)
        if said is None or type(said.value) is not type(right.value):
            return "wrong format"
        if self._key and self._name(said) is None:
            return "wrong format"
        is_named_before = self.labels and self._key is None and said.before in self.labels
        if said.before != right.before and not is_named_before:
            return "wrong format"
        if self._name(said) != self._name(right):
            return "wrong label"
        if said.value != right.value:
            return "wrong argument"
        runs_on = said.after != right.after and said.after.startswith(right.after)
        return "ran on" if runs_on else "wrong format"


def _parse(text: str) -> _Call | None:
    start = re.search(r"[{\[]\s*[\"{}\[]", text)
    if start is None:
        return None
    try:
        value, stop = json.JSONDecoder().raw_decode(text, start.start())
    except (ValueError, RecursionError):
        return None
    return _Call(text[: start.start()].strip(), value, text[stop:].strip())


def _field(value: Any, key: str) -> str | None:
    """Of an object, or of the first in a list of them, as some templates write a call."""
    first = value[0] if isinstance(value, list) and value else value
    entry = first.get(key) if isinstance(first, dict) else None
    return entry if isinstance(entry, str) else None


def _naming_field(values: list[Any]) -> tuple[str | None, list[str]]:
    """The first field that holds a label in every value, and those labels."""
    first = values[0][0] if isinstance(values[0], list) and values[0] else values[0]
    for key in first if isinstance(first, dict) else ():
        names = [name for value in values if (name := _field(value, key)) is not None]
        if len(names) == len(values) and _are_labels(names):
            return key, names
    return None, []


def _are_labels(texts: Collection[str]) -> bool:
    """Several short texts that each recur."""
    distinct = set(texts)
    do_recur = 1 < len(distinct) <= min(_MOST_LABELS, len(texts) / 2)
    return do_recur and max(map(len, distinct)) <= _LONGEST_LABEL


def _starts_with(text: str, start: str) -> bool:
    """Not within a word: "Nothing" does not start with "No"."""
    return text.startswith(start) and not re.fullmatch(r"\w\w", start[-1:] + text[len(start) :][:1])


def _sample(example: Example, reply: ScoredReply) -> Sample:
    prompt = prompt_end(example.row.prompt, _SHOWN_CHARACTERS)
    answer, text = (beginning(whole, _SHOWN_CHARACTERS) for whole in (example.answer.text, reply.text))
    return Sample(example.row.where, prompt, answer, text, reply.ended)


def _varied(samples: list[Sample]) -> list[Sample]:
    """The first few, with different answers where there are any."""
    firsts = {sample.answer: sample for sample in reversed(samples)}
    return sorted(samples, key=lambda sample: firsts[sample.answer] is not sample)[:_SAMPLES]


def _confusion(labels: list[str], right: list[str | None], said: list[str | None]) -> Confusion:
    cells, present = Counter(zip(right, said, strict=True)), {*right, *said}
    shown = [label for label in labels if label in present]
    return Confusion(shown, [[cells[label, other] for other in (*shown, None)] for label in shown])
