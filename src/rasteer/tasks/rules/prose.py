"""Rules on a reply's wording: its length, Markdown, loops, and text that it must hold."""

import re
import unicodedata
from collections.abc import Callable

from rasteer.errors import InputError
from rasteer.tasks.rules.base import Rule
from rasteer.tasks.rules.sentences import sentences

# Chinese and Japanese put no space between words, so each of their characters counts as one.
UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]*[^\W_{UNSPACED}][^\s{UNSPACED}]*")

# Each kind of markup, and what is left of it in plain text.
_MARKDOWN = [
    (re.compile(pattern, re.MULTILINE), plain)
    for pattern, plain in (
        (r"^[ \t]*(?:```|~~~)[\w+#-]*[ \t]*(?:\n|\Z)", ""),
        (r"^[ \t]*(?:([-*_=])(?:[ \t]*\1){2,}|\|?[ :]*--[-: ]*\|[-:| ]*)[ \t]*(?:\n|\Z)", ""),
        (r"^[ \t]*(?:#{1,6}|>+|[-*+]|\d{1,3}[.)])[ \t]+(?=\S)", ""),
        (r"^[ \t]*\|[ \t]*(.*?)[ \t]*\|[ \t]*$", lambda row: re.sub(r"\s*\|\s*", ", ", row[1])),
        (r"!?\[([^\[\]\n]+)\]\((?:https?:|mailto:|www\.|[#/.])[^()\s]*\)", r"\1"),
        (r"(?<![A-Za-z0-9*])(\*{1,3})(?=[^\s*])(.+?)(?<=[^\s*])\1(?![A-Za-z0-9*])", r"\2"),
        (r"(?<!\w)(_{1,2}|~~)(?=[^\s_])(.+?)(?<=[^\s_])\1(?!\w)", r"\2"),
        (r"(`+)([^`\n]+)\1", r"\2"),
    )
]

# A loop is a stretch said three times running. It must be this long in all, since "ha ha ha" is none.
_LOOP_CHARACTERS = 24
_REPEAT = re.compile(r"(.{1,200}?)\1{2,}", re.DOTALL)
# A sentence with fewer words than this, such as "Yes.", may well be said twice.
_REPEATED_WORDS = 5


def words(text: str) -> list[str]:
    return _WORD.findall(text)


def without_markdown(text: str) -> str:
    for markup, plain in _MARKDOWN:
        text = markup.sub(plain, text)
    return text


def loop_start(text: str) -> int | None:
    """Where the text begins to say again what it has said."""
    starts = [
        # A stretch may be found with the last sentence's full stop at its start.
        repeat.end(1) + len(repeat[1]) - len(repeat[1].lstrip(".!?"))
        for repeat in _REPEAT.finditer(text + " ")
        if len(repeat.group()) >= _LOOP_CHARACTERS and repeat[1].strip(" -=_|")
    ]
    seen, place = set(), 0
    for sentence in sentences(text):
        place = text.index(sentence, place)
        wording = tuple(re.findall(r"\w+", without_markdown(sentence).casefold()))
        if wording in seen and len(words(sentence)) >= _REPEATED_WORDS:
            starts.append(place)
        seen.add(wording)
        place += len(sentence)
    return min(starts, default=None)


class Predicate(Rule):
    """A test of the output alone. `supplied` gives the output with the text that the rule asks for."""

    def __init__(self, name: str, test: Callable[[str], bool], supplied: Callable[[str], str] = str) -> None:
        self.name, self._test, self._supplied = name, test, supplied

    def passes(self, prompt: str, output: str) -> bool:
        return self._test(unicodedata.normalize("NFC", output))

    def with_own_text(self, output: str) -> str:
        return output if self.passes("", output) else self._supplied(output)


def at_most(split: Callable[[str], list[str]]) -> Callable[[str, str], Rule]:
    def build(name: str, most: str) -> Rule:
        if not (most.strip().isdecimal() and int(most)):
            raise InputError(f"The rule {name} needs a whole number above 0 after its colon.")
        return Predicate(name, lambda output: len(split(output)) <= int(most))

    return build


def comparing(
    test: Callable[[str, str], bool], supplied: Callable[[str, str], str] = lambda output, _: output
) -> Callable[[str, str], Rule]:
    """`test` and `supplied` take the output, and the text after the rule's colon."""

    def build(name: str, text: str) -> Rule:
        text = unicodedata.normalize("NFC", text)
        return Predicate(name, lambda output: test(output, text), lambda output: supplied(output, text))

    return build


def holds_any(output: str, listed: str) -> bool:
    return any(text.strip() in output for text in listed.split(",") if text.strip())
