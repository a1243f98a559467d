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


def _system_key(prompt: Prompt) -> str:
    """Digits are left out, since many system prompts hold the date or an id."""
    return digest(re.sub(r"\d+|\s+", "", instructions(prompt)), prompt.tools, bool(prompt.messages))


class TaskSystems:
    """The system prompts of a task's rows, against which a log's are matched. There are `count` of them.

    Where most rows have one of their own, as with a user's name or retrieved text in it, they count as one.
    One with under a third of the commonest's rows is left out: review.jsonl may hold a few of other jobs.
    """

    def __init__(self, task: Sequence[Prompt]) -> None:
        counts, by_key = Counter(map(_system_key, task)), {_system_key(prompt): prompt for prompt in task}
        self._usual = by_key[counts.most_common(1)[0][0]] if task else Prompt()
        self._words = {key: words_in(instructions(prompt)) for key, prompt in by_key.items()}
        self._tools = {key: (prompt.tools, bool(prompt.messages)) for key, prompt in by_key.items()}
        shared = set.intersection(*self._words.values()) if task else set()
        is_filled_in = len(counts) > max(2, len(task) / 2) and len(shared) >= 3
        if not is_filled_in:
            most = max(counts.values(), default=0)
            self._words = {key: words for key, words in self._words.items() if 3 * counts[key] >= most}
        self._shared, self.count = (shared, 1) if is_filled_in else (set(), len(self._words))

    def as_asked(self, prompt: Prompt) -> Prompt:
        """Beside a task of chats, plain text is a user's message under the task's usual system prompt."""
        if prompt.messages or not self._usual.messages:
            return prompt
        turns = (*_system_turns(self._usual), {"role": "user", "content": prompt.text})
        return Prompt(messages=turns, tools=self._usual.tools)

    def key(self, prompt: Prompt) -> tuple[str, bool]:
        """The same for prompts of one job, and whether that is a job of the task."""
        key = _system_key(prompt)
        if key in self._words:
            return "task" if self._shared else key, True
        words = words_in(instructions(prompt))
        if self._shared and len(self._shared & words) >= _SAME_INSTRUCTIONS * len(self._shared):
            return "task", True
        for known, known_words in self._words.items():
            is_alike = len(known_words & words) > _SAME_INSTRUCTIONS * len(known_words | words)
            if is_alike and self._tools[known] == (prompt.tools, bool(prompt.messages)):
                return known, True
        return key, False
