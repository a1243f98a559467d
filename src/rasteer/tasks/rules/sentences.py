"""Where sentences end, in whatever language a reply is written."""

import re

import sentencex

_LINE = re.compile(r"\S(?:[^\n]*\S)?")
# sentencex ends no sentence inside a quotation or brackets, so a line that is all one is read from within.
_ENCLOSED = re.compile(r'^["“«(]([^"“”«»()]*)["”»)]$')
_CLOSED = re.compile(r"""[.!?…؟۔।。！？]["'”’»)\]」』）*_]*\Z""")  # noqa: RUF001
_EMPHASIS = re.compile(r"[*_]*")
# The false ends that sentencex is known to find: a list's number, most German ordinals, and "approx."
_NO_END = re.compile(
    r"(?:^\d{1,3}|: 1(?:\. .*\s\d)?|\b(?:[AaIi]m|zu[mr]|vom|de[mnrs]|die|das) \d{1,3}|\b[Aa]pprox)\.\Z"
)


def sentence_ends(text: str) -> list[int]:
    """The place after each sentence that is closed by its punctuation or by a line break."""
    ends: list[int] = []
    for line in _LINE.finditer(text):
        ends += (line.start() + end for end in _ends_within(line.group(), text))
        if _CLOSED.search(line.group()) or "\n" in text[line.end() :]:
            ends.append(line.end())
    starts = [0, *ends]
    return [end for start, end in zip(starts, ends, strict=False) if _has_words(text[start:end])]


def sentences(text: str) -> list[str]:
    """Each keeps the whitespace before it. The last may be unfinished."""
    ends = sentence_ends(text)
    pieces = (text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
    return list(filter(_has_words, pieces))


def _ends_within(line: str, text: str) -> list[int]:
    """A false end would teach a model to stop in mid-sentence, so any doubt speaks against an end."""
    line = _ENCLOSED.sub(r" \1", line).encode(errors="replace").decode()
    candidates = _boundaries("en", line)
    if any(line[end - 1] == "." for end in candidates):
        import py3langid  # Its model takes half a second to load.

        # Each language has its own abbreviations.
        agreed = _boundaries(py3langid.classify(text.encode(errors="replace"))[0], line)
        candidates = [end for end in candidates if end in agreed or line[end - 1] != "."]
    ends = [0]
    for end in candidates:
        sentence, rest = line[ends[-1] : end].strip(), line[end:].lstrip()
        # Where sentences start with a capital, a word in lower case follows an abbreviation.
        goes_on = sentence.endswith(".") and sentence[:1].isupper() and rest.partition(" ")[0].islower()
        if not (goes_on or _NO_END.search(sentence)):
            ends.append(end + len(_EMPHASIS.match(line, end)[0]))  # type: ignore[index]
    return ends[1:]


def _boundaries(language: str, line: str) -> list[int]:
    """All but the line's own end."""
    found = sentencex.get_sentence_boundaries(language, line)
    return [one["start_index"] + len(one["text"].rstrip()) for one in found[:-1]]


def _has_words(text: str) -> bool:
    return any(map(str.isalnum, text))
