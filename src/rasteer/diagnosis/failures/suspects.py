"""Rows whose own answer looks wrong, judged by the task's other rows and the model's reply."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from difflib import get_close_matches
from typing import NamedTuple

from rasteer.diagnosis.records import Suspect, beginning, prompt_end, user_text
from rasteer.measure.examples import Example

_MOST_SUSPECTS = 20
# Of so many rows with the most similar prompts, so many must side with the model, and none with the row.
_NEIGHBOURS, _AGREEING = 5, 4
# Each search for neighbours reads every row, so only this many are made.
_MOST_SEARCHES = 200
# A label on one row may be a misspelling of one that is on this many.
_COMMON = 5


class Labelled(NamedTuple):
    """A row's own `label`, and the one that the model `said`. Either is None where there is none."""

    example: Example
    label: str | None
    said: str | None


def find_suspects(rows: Sequence[Labelled], judged: int) -> list[Suspect]:
    """Among the first `judged` rows."""
    doubts = _outvoted(rows, judged) | _misspelt(rows) | _contradicted(rows)
    return [_suspect(rows[at].example, *doubts[at]) for at in sorted(doubts) if at < judged][:_MOST_SUSPECTS]


def _suspect(example: Example, likelier: str, reason: str) -> Suspect:
    prompt, answer = prompt_end(example.row.prompt, 200), beginning(example.answer.text, 200)
    return Suspect(example.row.where, prompt, answer, beginning(likelier, 200), reason)


def _contradicted(rows: Sequence[Labelled]) -> dict[int, tuple[str, str]]:
    answers: dict[tuple, Counter[str]] = defaultdict(Counter)
    # Rows with other distractors ask another question of the same prompt.
    keys = [(row.example.row.prompt.key, row.example.has_distractors and _options(row)) for row in rows]
    for key, row in zip(keys, rows, strict=True):
        answers[key][row.example.answer.text] += 1
    return {
        at: (other, "The same prompt has another answer at least as often.")
        for at, (key, row) in enumerate(zip(keys, rows, strict=True))
        for other, count in answers[key].most_common(2)
        if other != row.example.answer.text and count >= answers[key][row.example.answer.text]
    }


def _options(row: Labelled) -> frozenset[str]:
    return frozenset(option.text for option in row.example.options)


def _misspelt(rows: Sequence[Labelled]) -> dict[int, tuple[str, str]]:
    counts = Counter(row.label for row in rows if row.label)
    common = {label.casefold(): label for label, count in counts.items() if count >= _COMMON}
    # Numbers and brackets differ by one character and are still right, so only words are compared.
    rare = [(at, row.label) for at, row in enumerate(rows) if row.label and counts[row.label] == 1]
    return {
        at: (common[close], "No other row has this label, and it is nearly a common one.")
        for at, label in rare
        if re.fullmatch(r"\D*[^\W\d]\D*", label)
        for close in get_close_matches(label.casefold(), common, 1, 0.85)
    }


def _outvoted(rows: Sequence[Labelled], judged: int) -> dict[int, tuple[str, str]]:
    disputed = [(at, row.said) for at, row in enumerate(rows[:judged]) if row.said and row.said != row.label]
    vectors = _word_vectors([user_text(row.example.row.prompt) for row in rows]) if disputed else []
    doubts = {}
    for at, said in disputed[:_MOST_SEARCHES]:
        likeness = [sum(x * vector.get(word, 0) for word, x in vectors[at].items()) for vector in vectors]
        similar = [other for other, value in enumerate(likeness) if value > 0 and other != at]
        nearest = sorted(similar, key=likeness.__getitem__)[-_NEIGHBOURS:]
        votes = Counter(rows[other].label for other in nearest)
        if votes[said] >= _AGREEING and not votes[rows[at].label]:
            reason = f"The model says so, as do {votes[said]} of the {_NEIGHBOURS} rows most like this one."
            doubts[at] = said, reason
    return doubts


def _word_vectors(texts: list[str]) -> list[dict[str, float]]:
    """Each text's words, weighted by inverse document frequency, at unit length."""
    words = [set(re.findall(r"\w+", text.casefold())) for text in texts]
    counts = Counter(word for text_words in words for word in text_words)
    vectors = []
    for text_words in words:
        weights = {word: math.log(len(texts) / counts[word]) for word in sorted(text_words)}
        length = math.hypot(*weights.values()) or 1
        vectors.append({word: weight / length for word, weight in weights.items()})
    return vectors
