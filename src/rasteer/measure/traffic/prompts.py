"""The parts of a prompt: the instructions that set its job, and the request within that job."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rasteer.scoring.content import words_of
from rasteer.storage import digest
from rasteer.tasks import SYSTEM_ROLES, Message, Prompt

# Instructions are the task's own, filled in otherwise, if they have this share of its words.
_SAME_INSTRUCTIONS = 0.85
# How many of a log's prompts `TaskSystems` should be shown.
LOOK_AHEAD = 2000
# A clause belongs to a template if it is at least this common, beside the commonest. Retrieved text is rarer.
_TEMPLATE_SHARE = 0.3
_SHORTEST_TEMPLATE = 10
# A system prompt with this many of the task's rows is a job of the task, however many another has.
_ROWS_OF_A_JOB = 8
# More system prompts than this around the same clauses are one template, even if each recurs.
_MOST_FIXED_JOBS = 20
_CLAUSE_END = re.compile(r'[\n.:!?<>"。：！？]')  # noqa: RUF001


def _system_turns(prompt: Prompt) -> list[Message]:
    return [turn for turn in prompt.messages if turn["role"] in SYSTEM_ROLES]


def instructions(prompt: Prompt) -> str:
    return "\n".join(turn.get("content") or "" for turn in _system_turns(prompt))


def request(prompt: Prompt) -> str:
    """What is asked: raw text, or a chat's last turn before the assistant's."""
    turns = [turn.get("content") or "" for turn in prompt.messages if turn["role"] != "assistant"]
    return turns[-1] if turns else prompt.text


def with_request(prompt: Prompt, text: str) -> Prompt:
    if not prompt.messages:
        return replace(prompt, text=text)
    turns = list(prompt.messages)
    last = max(index for index, turn in enumerate(turns) if turn["role"] != "assistant")
    turns[last] = turns[last] | {"content": text}
    return replace(prompt, messages=tuple(turns))


def words_in(text: str) -> set[str]:
    return set(words_of(text))


def job_key(prompt: Prompt) -> str:
    """Digits are left out, since many system prompts hold the date or an id."""
    return digest(re.sub(r"\d+|\s+", "", instructions(prompt)), prompt.tools, bool(prompt.messages))


def _clauses(prompt: Prompt) -> set[str]:
    parts = (
        " ".join(words_of(part)) for part in _CLAUSE_END.split(re.sub(r"\d+", "0", instructions(prompt)))
    )
    return set(filter(None, parts))


def _form(prompt: Prompt) -> tuple[object, ...]:
    return prompt.tools, bool(prompt.messages)


def _template(task: Prompt, others: Sequence[tuple[str, set[str]]]) -> set[str]:
    """The clauses of a system prompt that stay the same, if the rest is filled in anew for each request.

    `others` has the key and the clauses of each system prompt that has been seen with the same tools.
    """
    own, distinct = _clauses(task), dict(others)
    counts = Counter(clause for clauses in distinct.values() for clause in clauses & own)
    most = max(counts.values(), default=0)
    template = {clause for clause, count in counts.items() if count > max(1, _TEMPLATE_SHARE * most)}
    uses = [key for key, clauses in others if template <= clauses]
    is_filled_in = len(set(uses)) > min(max(2, len(uses) / 2), _MOST_FIXED_JOBS)
    return template if is_filled_in and sum(map(len, template)) >= _SHORTEST_TEMPLATE else set()


class TaskSystems:
    """The system prompts of a task's rows, against which a log's are matched. There are `count` of them.

    Those that fill in one template, as with retrieved text, count as one. `logged` is a part of the log,
    which shows the template even if the task has one row. A system prompt with few rows, beside the
    commonest, is left out: a file of reviewed rows may hold a few of other jobs.
    """

    def __init__(self, task: Sequence[Prompt], logged: Sequence[Prompt] = ()) -> None:
        seen = [(_form(prompt), job_key(prompt), _clauses(prompt)) for prompt in (*task, *logged)]
        self._templates: dict[str, tuple[tuple[object, ...], set[str]]] = {}
        for prompt in list({job_key(prompt): prompt for prompt in task}.values())[:_MOST_FIXED_JOBS]:
            others = [(key, clauses) for form, key, clauses in seen if form == _form(prompt)]
            if not self._template_key(prompt) and (template := _template(prompt, others)):
                self._templates[digest(sorted(template), prompt.tools)] = _form(prompt), template
        keys = [self._template_key(prompt) or job_key(prompt) for prompt in task]
        counts, by_key = Counter(keys), dict(zip(keys, task, strict=True))
        self._usual = by_key[counts.most_common(1)[0][0]] if task else Prompt()
        self._jobs = {
            key: (_form(prompt), words_in(instructions(prompt)))
            for key, prompt in by_key.items()
            if 3 * counts[key] >= max(counts.values()) or counts[key] >= _ROWS_OF_A_JOB
        }
        self.count = len(self._jobs)

    def _template_key(self, prompt: Prompt) -> str | None:
        clauses = _clauses(prompt) if self._templates else set()
        fitting = (
            key for key, (form, own) in self._templates.items() if own <= clauses and form == _form(prompt)
        )
        return next(fitting, None)

    def as_asked(self, prompt: Prompt) -> Prompt:
        """Beside a task of chats, plain text is a user's message under the task's usual system prompt."""
        if prompt.messages or not self._usual.messages:
            return prompt
        turns = (*_system_turns(self._usual), {"role": "user", "content": prompt.text})
        return Prompt(messages=turns, tools=self._usual.tools)

    def key(self, prompt: Prompt) -> tuple[str, bool]:
        """The same for prompts of one job, and whether that is a job of the task."""
        key = self._template_key(prompt) or job_key(prompt)
        if key in self._jobs:
            return key, True
        words = words_in(instructions(prompt))
        for known, (form, known_words) in self._jobs.items():
            is_alike = len(known_words & words) > _SAME_INSTRUCTIONS * len(known_words | words)
            if is_alike and form == _form(prompt):
                return known, True
        return key, False
