"""When two prompts are the same piece of evidence, and which prompts are never trained on.

Both depend on the prompt alone, so every command agrees on them, whatever else it has read.
"""

import re
import unicodedata
from functools import lru_cache

from rasteer.config.traffic import TRAFFIC
from rasteer.storage import digest
from rasteer.tasks.chat import answer_text
from rasteer.tasks.rows import SYSTEM_ROLES, Message, Prompt

# An address, an id with its hyphens, a number, a word, or any other character.
TOKEN = re.compile(r"(?a:\b[\w.+-]{1,64}@\w[\w.-]*\w|\b\w+(?:-\w+)+|\w+(?![^\W\d]))|\d+|[^\W\d]+|\S")
SLOT = "\0"
_ID = re.compile(r"\d|\w@\w")
_RUN_OF_SLOTS = re.compile(rf"{SLOT}(?:[.,:/'-]?{SLOT})+")
_SENTENCE_MARKS = str.maketrans("", "", ".,!?。、")


def is_id(token: str) -> bool:
    """A number, an address, or anything else with a digit in it."""
    return bool(_ID.search(token))


def joined(tokens: list[str]) -> str:
    """A run of slots is one slot, as in a date, or a name of two words."""
    return _RUN_OF_SLOTS.sub(SLOT, "".join(tokens))


def template_of(text: str) -> str:
    """The text without its ids, letter case, spaces and sentence marks.

    Where ids outnumber words, as in arithmetic or a table, they are what it says, and they stay.
    """
    tokens = TOKEN.findall(unicodedata.normalize("NFKC", text).casefold())
    blanked = joined([SLOT if is_id(token) else token for token in tokens])
    words = sum(token[0].isalpha() and not is_id(token) for token in tokens)
    kept = blanked if blanked.count(SLOT) <= words else "".join(tokens)
    return kept.translate(_SENTENCE_MARKS) or kept


def near_copy_key(prompt: Prompt) -> str:
    """Equal for near-copies, such as "ping 17" and "Ping 204!". Raw text equals a lone user's turn."""
    texts = map(_text_of, prompt.messages) if prompt.messages else [prompt.text]
    return digest(*map(_hashed_template, texts))


def request_key(prompt: Prompt) -> str:
    """Without the system turns, which within one job may differ by no more than a user's name."""
    turns = tuple(turn for turn in prompt.messages if turn["role"] not in SYSTEM_ROLES)
    return near_copy_key(Prompt(prompt.text, turns))


def is_held_out(prompt: Prompt, seed: int) -> bool:
    """Whether a logged prompt is kept for measuring a patch. Near-copies get the same answer."""
    return uniform(seed, "part", near_copy_key(prompt)) < TRAFFIC.held_out_share


def sample_rank(template: str, seed: float) -> float:
    """A log's sample takes the lowest ranks. `review` and `repair` share them, and so their replies."""
    return uniform(seed, "order", template)


def uniform(*key: object) -> float:
    """A number in [0, 1) that is random across keys, and always the same for one."""
    hexadecimal = digest(*key)
    return int(hexadecimal, 16) / 16 ** len(hexadecimal)


def _text_of(turn: Message) -> str:
    content = turn.get("content") or ""
    return answer_text(turn | {"content": content}) if turn.get("tool_calls") else content


@lru_cache(64)  # A log repeats its system prompts.
def _hashed_template(text: str) -> str:
    return digest(template_of(text))
