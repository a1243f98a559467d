"""What replies say, apart from whether they pass: what a change loses and adds, and how much they vary."""

import json
import re
import unicodedata
from collections.abc import Sequence

from rasteer.tasks.rules.prose import UNSPACED, without_markdown
from rasteer.tasks.rules.schema import is_json

_WORD = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")
_WORD_OR_SYMBOL = re.compile(r"\w+|\S")
# Quotes, a full stop that ends a sentence, and a trailing comma.
_LAYOUT = re.compile(r"""(?<!\d)["']|["'](?=[,:}\]])|[.。](?=["\s]|\Z)|,(?=\s*[}\]])""")
_CLAUSE_BREAK = re.compile(r"[:.!?\n。\uff1a\uff01\uff1f]")
# A shorter reply that is taken from the request is a choice among its options.
_ECHO_WORDS = 3


def words_of(text: str) -> list[str]:
    """Without case, punctuation or markup."""
    return _WORD.findall(text.casefold())


def content_changed(old: str, new: str) -> bool:
    """Whether `new` may say less than `old`, or something else. Both are whole replies.

    Only these leave the content as it was: spacing, case, quotes, full stops, Markdown, closing the last
    brackets, the order of JSON keys, and wrapping the whole text as the one string of a JSON value.
    """
    if _wording(old) == _wording(new):
        return False
    old, new = _plain(old), _plain(new)
    if is_json(old) and is_json(new):
        return _with_sorted_keys(old) != _with_sorted_keys(new)
    values = json_values(new)
    return not (len(values) == 1 and _wording(values[0]) == _wording(old))


def _plain(text: str) -> str:
    """A link's address is content, so a link is not taken for markup."""
    text = unicodedata.normalize("NFC", text)
    return text if is_json(text) else without_markdown(text.replace("](", "] ("))


def _wording(text: str) -> list[str]:
    return _WORD_OR_SYMBOL.findall(_LAYOUT.sub(" ", _plain(text)).rstrip("}], \n").casefold())


def _with_sorted_keys(text: str) -> str:
    return json.dumps(json.loads(text), sort_keys=True)


def json_values(text: str) -> list[str]:
    """The strings, numbers and truth values of a JSON text, in order. Any other text is its own one value."""
    waiting, values = [json.loads(text) if is_json(text) else text], []
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list):
            waiting += reversed(value.values() if isinstance(value, dict) else value)
        else:
            values.append(value if isinstance(value, str) else json.dumps(value))
    return values


def is_echo(request: str, reply: str) -> bool:
    """Whether the reply only repeats the request, or its last sentences. JSON keys are ignored."""
    said = words_of(" ".join(json_values(reply)))
    starts = [0, *(mark.end() for mark in _CLAUSE_BREAK.finditer(request))]
    return len(said) >= _ECHO_WORDS and any(words_of(request[start:]) == said for start in starts)


def share_missing(text: str, other: str) -> float:
    """The share of the words of `text` that `other` lacks."""
    words, others = words_of(text), set(words_of(other))
    return sum(word not in others for word in words) / len(words) if words else 0.0


def content_kept(old: str, new: str) -> float:
    """The share of the new reply's words that the old one had. A reply emptied of words keeps nothing."""
    return 1 - share_missing(new, old) if words_of(new) else float(not words_of(old))


def variety(replies: Sequence[str]) -> float:
    """The share of distinct wordings among the replies: 1 if all differ, and near 0 if all are the same."""
    return len({tuple(words_of(reply)) for reply in replies}) / len(replies) if replies else 1.0
