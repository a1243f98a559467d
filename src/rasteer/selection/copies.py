"""Near-copies among labelled rows, whose answers show whether a number or a name in them matters."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from scipy.cluster.hierarchy import DisjointSet

from rasteer.config.selection import SELECTION
from rasteer.measure.examples import Example
from rasteer.tasks import Prompt
from rasteer.tasks.copies import SLOT, TOKEN, is_id, joined


@dataclass(frozen=True)
class Copies:
    """`clusters` maps a prompt's loose key to that of its cluster. Any other prompt is a cluster itself."""

    clusters: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def among(cls, rows: Sequence[Example]) -> "Copies":
        linked = DisjointSet(example.row.prompt.loose_key for example in rows)
        conversations = defaultdict(list)
        for example in rows:
            conversations[example.row.conversation or example.row.prompt.loose_key].append(example)
        for template in (*conversations.values(), *_templates(rows)):
            for example in template:
                linked.merge(template[0].row.prompt.loose_key, example.row.prompt.loose_key)
        return cls({key: linked[key] for key in linked})

    def key(self, example: Example) -> str:
        loose_key = example.row.prompt.loose_key
        return self.clusters.get(loose_key, loose_key)

    def grouped(self, rows: Sequence[Example]) -> list[list[int]]:
        """The rows' indices, cluster by cluster."""
        indices = defaultdict(list)
        for index, example in enumerate(rows):
            indices[self.key(example)].append(index)
        return list(indices.values())

    def count(self, rows: Sequence[Example]) -> int:
        return len(set(map(self.key, rows)))

    def unseen(self, rows: Sequence[Example], learnt: Sequence[Example]) -> list[Example]:
        """A near-copy of a learnt row could be right by heart, so it is no evidence."""
        learnt_keys = set(map(self.key, learnt))
        return [example for example in rows if self.key(example) not in learnt_keys]


def _templates(rows: Sequence[Example]) -> Iterator[list[Example]]:
    """Sets of rows that are alike outside their slots, and whose answer does not depend on those slots."""
    turns = [_turns(example.row.prompt) for example in rows]
    prompts_with = Counter(word for prompt in set(map(_vocabulary, turns)) for word in prompt)
    group_sizes = Counter(example.row.group for example in rows)

    def rare_words(words: list[str]) -> set[str]:
        rare = {word for word in words if prompts_with[word] == 1 and word.isalpha()}
        common = sum(word.isalpha() and word not in rare for word in words)
        return _ids(words) | (rare if common >= SELECTION.common_words_per_slot * len(rare) else set())

    # Each is tried apart: a wider one may also blank the word that sets the answer.
    for slots in (_ids, _ids_and_names, rare_words):
        alike = defaultdict(list)
        for example, prompt in zip(rows, turns, strict=True):
            blanks = [slots(words) for words in prompt]
            # An answer that only repeats the prompt's id is still the same answer.
            answer = _blanked(TOKEN.findall(example.label), set().union(*blanks))
            alike[tuple(map(_blanked, prompt, blanks))].append((example, answer))
        for pairs in alike.values():
            template, answers = [example for example, _ in pairs], Counter(answer for _, answer in pairs)
            has_one_answer = max(answers.values()) >= SELECTION.one_answer_share * len(template)
            if has_one_answer and not _is_named_group(template, group_sizes):
                yield template


def _is_named_group(template: list[Example], group_sizes: Counter[str]) -> bool:
    """Whoever names a template as a whole group says that it is the job, as in `parens`."""
    row = template[0].row
    is_named = row.group not in ("all", row.answer, template[0].label) and not row.group.startswith("{")
    is_whole = sum(example.row.group == row.group for example in template) == group_sizes[row.group]
    return is_named and is_whole and len(group_sizes) > 1


def _turns(prompt: Prompt) -> list[list[str]]:
    texts = [prompt.text, *(turn.get("content") or str(turn.get("tool_calls")) for turn in prompt.messages)]
    return [TOKEN.findall(text) for text in texts]


def _vocabulary(turns: list[list[str]]) -> frozenset[str]:
    return frozenset(word for words in turns for word in words)


def _ids(words: list[str]) -> set[str]:
    return {word for word in words if is_id(word)}


def _ids_and_names(words: list[str]) -> set[str]:
    return _ids(words) | {word for word in words if word[0].isupper()}


def _blanked(words: list[str], blanks: set[str]) -> str:
    return joined([SLOT if word in blanks else word.casefold() for word in words])
