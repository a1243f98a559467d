"""The least change that makes a reply pass. The rule may be opaque, so edits are tried from least to most."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import product

from rasteer.harvesting.json_edits import (
    Schema,
    closed_early,
    conformed,
    dumped_like,
    json_start,
    usual_shapes,
)
from rasteer.scoring.content import words_of
from rasteer.tasks import Row, Rule
from rasteer.tasks.rules.base import RuleError, RuleTimeoutError
from rasteer.tasks.rules.custom import Mender, question_of
from rasteer.tasks.rules.prose import loop_start, sentence_ends, sentences, without_markdown

_FENCED = re.compile(r"```[\w+#-]*[ \t]*\n(.*?)\n?[ \t]*```", re.DOTALL)
_EMOJI = re.compile(r" ?[\U0001f000-\U0001faff\u2600-\u27bf\u2b50][\ufe0f\u200d]*")
_CLAUSE_END = re.compile(r"[,;:](?=\s)|\s[-–—(]|\s(?=(?:and|but|which|because|while|such as|including)\s)")
_SPAN = re.compile(
    r"(?<=\*\*)[^*\n]+(?=\*\*)|(?<=\")[^\"\n]+(?=\")|(?<=`)[^`\n]+(?=`)|-?\w+(?:[-.,:/@']\w+)*"
)
_NAMED_KEY = re.compile(r"""["'`](\w+)["'`]""")
# Stock phrases that would pass most rules, and answer nothing.
_PLEASANTRY = re.compile(
    r"\W*(?:sure|certainly|of course|okay|absolutely|hello|hi|(?:that's an? |what an? )?\w+ question"
    r"|i(?:'m| am|'d be| would be) (?:here|happy|glad) to (?:help|assist)[^.!?:\n]*|i can help(?: with that)?"
    r"|i(?:'m| am) sorry(?: for (?:the|any) \w+)?|how (?:can|may) i (?:help|assist)(?: you)?(?: today)?)\b",
    re.IGNORECASE,
)
_DEPENDENT = re.compile(r"\W*(?:but |and )?(?:as|to|if|when|while|because|although|since|for|in)\b", re.I)
# Shorter words are mostly grammar, which any two texts share.
_CONTENT_LETTERS = 4
# Fewer words than this before a comma are a lead-in, such as "In short", and no statement.
_CLAUSE_WORDS = 4


class Editor:
    """`shapes` are those of the JSON replies among the `passing` ones, each with one such reply."""

    def __init__(self, passing: Sequence[str], mend: Mender | None) -> None:
        self.mend, self.shapes = mend, usual_shapes(passing)

    def least_change(
        self, row: Row, rule: Rule, passes: Callable[[str], bool], reply: str, ended: bool
    ) -> str | None:
        """`passes` is the verdict on a whole reply. `rule` is asked only for its schema and its own mend."""
        return self.by_user(row, passes, reply) or self.edited(row, rule, passes, reply, ended)

    def edited(
        self, row: Row, rule: Rule, passes: Callable[[str], bool], reply: str, ended: bool
    ) -> str | None:
        lead, body = reply[: len(reply) - len(reply.lstrip(" "))], reply.lstrip(" ")
        tried = {""}
        for text in self._candidates(row, rule, lambda text: _accepts(passes, lead + text), body, ended):
            if text.strip() not in tried and _accepts(passes, lead + text):
                return lead + text
            tried.add(text.strip())
        return None

    def by_user(self, row: Row, passes: Callable[[str], bool], reply: str) -> str | None:
        text = self.mend(row, row.prompt.opening, reply) if self.mend else None
        return text if text and passes(text) else None

    def _candidates(
        self, row: Row, rule: Rule, passes: Callable[[str], bool], reply: str, ended: bool
    ) -> Iterator[str]:
        start = json_start(reply)
        closed = [] if start is None else closed_early(reply[start:])
        finished = reply if ended else reply[: max(sentence_ends(reply), default=0)]
        yield from (cuts := _cuts(reply, ended))
        yield from _FENCED.findall(reply)
        yield from closed
        beginnings = [*([reply] if ended else ()), *cuts]
        yield from (_by_rule(rule, row, text) for text in beginnings)
        # Broken JSON is no prose, and would make a poor value.
        prose = beginnings if start is None else []
        values = [json.loads(text) for text in closed[:1]] or [text.strip() for text in prose if text.strip()]
        yield from self._reshaped(row, rule, values, "".join(closed[:1]))
        if start is None:
            yield from _telling_spans(finished, question_of(row), passes)
            yield from _rewordings(reply, finished, question_of(row), passes)

    def _reshaped(self, row: Row, rule: Rule, values: list[object], layout: str) -> Iterator[str]:
        """Towards the rule's schema, the shape of replies that pass, or the keys that the prompt names."""
        asked = " ".join([row.prompt.text, *(turn.get("content") or "" for turn in row.prompt.messages)])
        keys = list(dict.fromkeys(_NAMED_KEY.findall(asked)))[:8] if "json" in asked.lower() else []
        schemas: list[Schema] = [
            *([rule.schema] if rule.schema else ()),
            *(shape for shape, _ in self.shapes),
            *([{"properties": {key: {} for key in keys}, "required": keys}] if keys else ()),
            *(
                {"properties": {key: {"type": kind}}}
                for key in keys
                for kind in ("string", "number", "array")
            ),
        ]
        layout = layout or next((reply for _, reply in self.shapes), "")
        for value, schema in product(values, schemas):
            with suppress(RecursionError):  # A schema that requires itself would wrap a value without end.
                yield dumped_like(layout, conformed(value, schema, schema))


def _accepts(passes: Callable[[str], bool], text: str) -> bool:
    """The rule need not expect our edits, so one that makes it raise has merely failed."""
    try:
        return passes(text)
    except RuleTimeoutError:
        raise
    except RuleError:
        return False


def _by_rule(rule: Rule, row: Row, text: str) -> str:
    for part in rule.parts:
        text = (part.can_mend and part.mend(row.prompt.opening, text)) or text
    return text


def is_pleasantry(text: str) -> bool:
    while phrase := _PLEASANTRY.match(text):
        text = text[phrase.end() :]
    return not words_of(text)


def _cuts(reply: str, ended: bool) -> list[str]:
    """Beginnings of the reply, as it is and as plain text. Those that keep the most words come first."""
    plain = _EMOJI.sub("", without_markdown(reply))
    texts = [reply, _EMOJI.sub("", reply), plain, _on_one_line(plain, ended)]
    cuts = [cut for text in texts for cut in _beginnings(text, ended)]
    return sorted(cuts, key=lambda cut: -len(words_of(without_markdown(cut))))


def _beginnings(text: str, ended: bool) -> list[str]:
    """To the end of a sentence or line, short of any loop. A colon promises more, so it ends nothing."""
    loop = loop_start(text)
    ends = [*sentence_ends(text), *([len(text)] if ended else ())]
    if loop is not None:
        ends = [end for end in ends if end <= loop] or [loop]
    cuts = (text[:end].rstrip() for end in reversed(ends))
    return [cut for cut in cuts if not (cut.endswith(":") or is_pleasantry(cut) or cut.count("```") % 2)]


def _on_one_line(text: str, ended: bool) -> str:
    """Each line becomes a sentence, but for a last one that was cut off."""
    *lines, last = [line.strip() for line in text.strip().splitlines() if line.strip()] or [""]
    return " ".join([*map(_with_full_stop, lines), _with_full_stop(last) if ended else last])


def _with_full_stop(text: str) -> str:
    return text + "." if text[-1:].isalnum() else text


def _telling_spans(reply: str, question: str, passes: Callable[[str], bool]) -> list[str]:
    """A label or number in the reply, if the rule wants it alone. If many pass, none is the answer."""
    spans = list(dict.fromkeys(_SPAN.findall(reply)))
    for spell in (str, str.lower, str.upper, str.capitalize):
        accepted = list(dict.fromkeys(spell(span) for span in spans if passes(spell(span))))
        new = [span for span in accepted if not set(words_of(span)) <= set(words_of(question))]
        if accepted:
            telling = new if len(accepted) > 1 else accepted
            return telling if len(telling) == 1 and not passes("word") else []
    return []


def content_words(text: str) -> list[str]:
    return [word for word in words_of(text) if len(word) >= _CONTENT_LETTERS or not word.isascii()]


def _rewordings(reply: str, finished: str, question: str, passes: Callable[[str], bool]) -> Iterator[str]:
    """Edits that drop a lead-in or a sentence, end at a clause, or change the case."""
    first, _, rest = finished.partition(", ")
    rest = rest.removeprefix("but ")
    without_lead_in = [rest[:1].upper() + rest[1:]] if is_pleasantry(first) else []
    yield from (cut for text in without_lead_in for cut in _cuts(text, True))
    parts = sentences(finished)
    for at, dropped in enumerate(parts):
        for cut in _cuts("".join(parts[:at] + parts[at + 1 :]).strip(), True)[: 1 if at else None]:
            is_on_topic = set(content_words(cut)) & set(content_words(question))
            if is_on_topic or is_pleasantry(dropped) or 2 * len(cut) >= len(finished):
                yield cut
    for text in (reply, *without_lead_in):
        yield from _to_a_clause(_on_one_line(without_markdown(text[: loop_start(text)]), False))
    for recased in (finished.lower(), finished.upper()):
        # A change of case would also slip past a ban on some word, so the rule must be seen to ask for it.
        spoilt = (
            recased.replace(word, word.swapcase(), 1) for word in recased.split() if word != word.swapcase()
        )
        if passes(recased) and not any(map(passes, spoilt)):
            yield recased


def _to_a_clause(text: str) -> Iterator[str]:
    """Beginnings that end with a main clause, the longest first."""
    for end in reversed(list(_CLAUSE_END.finditer(text))):
        beginning = text[: end.start()].rstrip(", ")
        is_dependent = _DEPENDENT.match(re.split(r"[,.!?] ", beginning)[-1])
        if len(words_of(beginning)) >= _CLAUSE_WORDS and not (is_dependent or is_pleasantry(beginning)):
            yield _with_full_stop(beginning)
