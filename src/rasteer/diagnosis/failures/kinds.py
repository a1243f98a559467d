"""How a model fails, from its whole replies: the kinds of failure, and which labels it confuses.

No model runs here.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from rasteer.diagnosis.failures.suspects import Labelled, find_suspects
from rasteer.diagnosis.records import Confusion, FailureKind, Failures, Sample, beginning, prompt_end
from rasteer.measure.examples import Example
from rasteer.tasks import Message
from rasteer.tasks.calls import calls_of, content_of
from rasteer.tasks.failures import describe_failure, first_object, label_at_start

_SAMPLES = 3
_SHOWN_CHARACTERS = 400
_MOST_LABELS = 200
_LONGEST_LABEL = 80


class ScoredReply(NamedTuple):
    """What the model wrote after the prompt, whether it then `ended`, and whether it scored `correct`."""

    text: str
    ended: bool
    correct: bool


def find_failures(
    examples: Sequence[Example], replies: Sequence[ScoredReply], others: Sequence[Example] = ()
) -> Failures:
    """`others` are further rows of the task, without replies. They help to know its labels."""
    known = [*examples, *others]
    due = [example.parse(example.answer.text) for example in known]
    answers, pairs = _Answers(due), list(zip(examples, replies, strict=True))
    right = list(map(answers.label, due))
    said, by_kind = right[: len(pairs)], defaultdict(list)
    for index, (example, reply) in enumerate(pairs):
        if not reply.correct:
            turn = example.parse(reply.text)
            said[index] = answers.label(turn)
            kind = describe_failure(example.row.prompt, turn, due[index], answers.labels)
            by_kind[kind].append(_sample(example, reply))
    kinds = [FailureKind(kind, len(samples), _varied(samples)) for kind, samples in by_kind.items()]
    kinds.sort(key=lambda kind: -kind.rows)
    confusion = _confusion(answers.labels, right[: len(said)], said) if answers.labels else None
    rows = [Labelled(*fields) for fields in zip(known, right, said + [None] * len(others), strict=True)]
    failing = sum(kind.rows for kind in kinds)
    return Failures(len(pairs), failing, kinds, confusion, find_suspects(rows, len(examples)))


class _Answers:
    """A task's answers. Their `labels` are their tools, a JSON field or their texts, if those recur."""

    def __init__(self, turns: list[Message]) -> None:
        objects = [found for turn in turns if (found := first_object(content_of(turn)))]
        self._key = _naming_field(objects) if len(objects) > len(turns) / 2 else None
        names = list(map(self._name, turns))
        if any(map(calls_of, turns)):  # Prose beside calls is seldom a label.
            names = [self._name(turn) for turn in turns if calls_of(turn)]
        self.labels = sorted(set(names) - {""}) if _are_labels(names) else []

    def _name(self, turn: Message) -> str:
        if calls := calls_of(turn):
            return calls[0].name
        text = content_of(turn).strip()
        return str((first_object(text) or {}).get(self._key, "")) if self._key else text

    def label(self, turn: Message) -> str | None:
        return label_at_start(self._name(turn), self.labels)


def _naming_field(objects: list[Message]) -> str | None:
    """The first field that holds a label in every object."""
    columns = {key: [one.get(key) for one in objects] for key in objects[0]}
    texts = {key: values for key, values in columns.items() if all(isinstance(one, str) for one in values)}
    return next((key for key, values in texts.items() if _are_labels(values)), None)  # type: ignore[arg-type]


def _are_labels(texts: Collection[str]) -> bool:
    """Several short texts that each recur."""
    distinct = set(texts)
    do_recur = 1 < len(distinct) <= min(_MOST_LABELS, len(texts) / 2)
    return do_recur and max(map(len, distinct)) <= _LONGEST_LABEL


def _sample(example: Example, reply: ScoredReply) -> Sample:
    prompt = prompt_end(example.row.prompt, _SHOWN_CHARACTERS)
    texts = map(example.shown, (example.answer.text, reply.text))
    answer, text = (beginning(whole, _SHOWN_CHARACTERS) for whole in texts)
    return Sample(example.row.where, prompt, answer, text, reply.ended)


def _varied(samples: list[Sample]) -> list[Sample]:
    """The first few, with different answers where there are any."""
    firsts = {sample.answer: sample for sample in reversed(samples)}
    return sorted(samples, key=lambda sample: firsts[sample.answer] is not sample)[:_SAMPLES]


def _confusion(labels: list[str], right: list[str | None], said: list[str | None]) -> Confusion:
    cells, present = Counter(zip(right, said, strict=True)), {*right, *said}
    shown = [label for label in labels if label in present]
    return Confusion(shown, [[cells[label, other] for other in (*shown, None)] for label in shown])
