"""The one way to mend a reply: the least edit that passes its rule, and keeps what the reply says.

The rule may be a black box, so edits are tried from least to most. No edit makes up a word or a value.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import cache, partial

from rasteer.mending.json_edits import json_edits, json_start, named_keys, usual_shapes, wrapped
from rasteer.mending.lead_ins import Replies, own_words
from rasteer.scoring.by_rule import ByRule
from rasteer.scoring.content import is_echo, json_values, words_of
from rasteer.tasks import Rule
from rasteer.tasks.rules.custom import Mender, question_of
from rasteer.tasks.rules.prose import Predicate, loop_start, without_markdown
from rasteer.tasks.rules.sentences import sentence_ends, sentences
from rasteer.tasks.rules.syntax import CodeRule

Accepts = Callable[[str], bool]
# An edited reply, and whether it keeps the answer.
Rewrite = tuple[str, bool]

_FENCED = re.compile(r"```[\w+#-]*[ \t]*\n(.*?)\n?[ \t]*```", re.DOTALL)
_EMOJI = re.compile(r" ?[\U0001f000-\U0001faff\u2600-\u27bf\u2b50][\ufe0f\u200d]*")
_WORD_OR_NUMBER = re.compile(r"-?\w+(?:[-.,:/@']\w+)*")
_FIRST_PHRASE = re.compile(r"\W*?(-?\w+(?:[-.,:/@' ]\w+)*)")
# A rule that passes one of these wants no particular format or label.
_ANY_PROSE = ("word", "This is a short sentence.")


class Unmended(Enum):
    """Why a reply has no target. The value follows a count of such replies."""

    LOSES = "would pass only if cut to a lead-in, a title or a part of the answer"
    ECHO = "would only repeat the request"
    CUT_OFF = "ran into the token limit (see --max-new-tokens)"
    NO_EDIT = "would pass only with other words or values"


def left_out_warnings(targets: Sequence[str | Unmended]) -> list[str]:
    """`targets` has an entry for each failing reply."""
    reasons = Counter(target for target in targets if isinstance(target, Unmended))
    if not reasons:
        return []
    listed = "; ".join(f"{count:,} {reason.value}" for reason, count in reasons.most_common())
    return [
        f"Left out {reasons.total():,} of {len(targets):,} failing replies, since no edit both passes the "
        f"rule and surely keeps what they say: {listed}. To teach them, give a function with --mend, or "
        "repair from rows with answers, without --validate."
    ]


class Editor:
    """`replies` are all the model's replies to a task: each with its scorer, and whether it passes."""

    def __init__(self, replies: Sequence[tuple[ByRule, str, bool]], mend: Mender | None) -> None:
        self._mend = mend
        self._replies = Replies([(question_of(scorer.row), reply) for scorer, reply, _ in replies])
        self._shapes = usual_shapes([reply for _, reply, passes in replies if passes])

    def target(self, scorer: ByRule, reply: str, ended: bool) -> str | Unmended:
        """What to teach in place of a failing reply. The user's `--mend` comes first, and is trusted."""
        row, clipped = scorer.row, scorer.clipped(reply)
        reply, ended = clipped, ended or clipped != reply
        if self._mend and (text := self._mend(row, row.prompt.opening, reply)) and scorer.passes(text):
            return text
        passes = cache(scorer.accepts)
        reason = Unmended.NO_EDIT if ended or loop_start(reply) is not None else Unmended.CUT_OFF
        for text, keeps_answer in self._edits(scorer, passes, reply, ended):
            if not (text.strip() and passes(text)):
                continue
            if is_echo(question_of(row), text):
                return Unmended.ECHO
            if keeps_answer:
                return text
            # Where the whole reply would pass but for its end, more tokens are what is needed.
            if ended or not passes(without_markdown(reply)):
                reason = Unmended.LOSES
        return reason

    def _edits(self, scorer: ByRule, passes: Accepts, reply: str, ended: bool) -> Iterator[Rewrite]:
        rule, opening = scorer.rule, scorer.row.prompt.opening
        if _knows_code(rule):
            mended = _mended_code(rule, opening, reply)
            # Closing code that was right until the token limit would teach the model to break off.
            if ended or not mended.startswith(reply.rstrip(", \t\r\n:;")):
                yield mended, True
            if opening:  # The other edits are for whole replies, not for the rest of a statement.
                return
        lead, body = reply[: len(reply) - len(reply.lstrip(" "))], reply.lstrip(" ")
        for text, keeps_answer in self._whole_edits(scorer, lambda text: passes(lead + text), body, ended):
            yield lead + text, keeps_answer

    def _whole_edits(self, scorer: ByRule, passes: Accepts, reply: str, ended: bool) -> Iterator[Rewrite]:
        rule, request = scorer.rule, question_of(scorer.row)
        shapes = [(rule.schema, "")] if rule.schema else self._shapes or named_keys(scorer.row.prompt)
        blocks, start = _FENCED.findall(reply), json_start(reply)
        if ended:
            yield from ((text, True) for text in _restyled(scorer, passes, reply))
        # Only a rule that wants a format shows that the prose around it is not the answer.
        if start == 0 or not any(map(passes, _ANY_PROSE)):
            yield from ((block, len(blocks) == 1) for block in blocks)
            if start is not None:
                shorten = partial(self._shortened, request)
                for text, is_whole in json_edits(reply[start:], ended, shapes, shorten):
                    yield text, len(blocks) < 2 and (is_whole or not self._names_topic(request, text))
            elif ended:
                yield from ((text, True) for text in wrapped(reply.strip(), shapes))
                yield from self._labels(request, passes, reply)
        if start is None and not _knows_code(rule):
            if ended:
                yield from self._without_banned_sentence(request, passes, reply)
            for beginning, keeps_answer in self._beginnings(request, reply):
                yield from ((text, keeps_answer) for text in _restyled(scorer, passes, beginning))

    def _without_banned_sentence(self, request: str, passes: Accepts, reply: str) -> Iterator[Rewrite]:
        """It must come after the answer, or be a stock opening."""
        parts = sentences(reply)
        for at, sentence in enumerate(parts):
            before, after = "".join(parts[:at]), "".join(parts[at + 1 :])
            if after and passes(before + _blanked(sentence) + after):
                is_stock = not before and self._replies.are_common(own_words(sentence, request))
                answer = after if is_stock else before
                yield (before + after).strip(), self._replies.keeps_answer(request, answer, "")

    def _beginnings(self, request: str, reply: str) -> Iterator[Rewrite]:
        """To the end of each sentence before any loop, the longest first."""
        loop = loop_start(reply)
        for end in reversed(sentence_ends(reply)):
            if loop is None or end <= loop:
                yield reply[:end], self._replies.keeps_answer(request, reply[:end], reply[end:])

    def _shortened(self, request: str, text: str) -> str | None:
        return next((cut for cut, keeps_answer in self._beginnings(request, text) if keeps_answer), None)

    def _names_topic(self, request: str, text: str) -> bool:
        """Whether JSON is down to one value that is taken from the request, and is no usual label."""
        values = json_values(text)
        is_taken = len(values) == 1 and not own_words(values[0], request)
        return is_taken and not self._replies.are_common(frozenset(words_of(values[0])))

    def _labels(self, request: str, passes: Accepts, reply: str) -> Iterator[Rewrite]:
        """The label that opens a reply, or its one new number. Further in, a label may be negated."""
        first, spans = _FIRST_PHRASE.match(reply), _WORD_OR_NUMBER.findall(reply)
        for spell in (str, str.lower, str.upper, str.capitalize):
            accepted = {spell(span) for span in spans if passes(spell(span))}
            if first and not passes(_blanked(spell(first[1]))):
                yield spell(first[1]), accepted <= {spell(first[1])}
            numbers = [span for span in accepted if span[-1].isdigit() and own_words(span, request)]
            if len(numbers) == 1:
                yield numbers[0], self._replies.are_common(own_words(reply, f"{request} {numbers[0]}"))


def _knows_code(rule: Rule) -> bool:
    return all(isinstance(part, CodeRule) for part in rule.parts)


def _mended_code(rule: Rule, opening: str, reply: str) -> str:
    """Mended by each part of the rule in turn. Empty if one of them cannot."""
    for part in rule.parts:
        if not isinstance(part, CodeRule) or (mended := part.mend(opening, reply)) is None:
            return ""
        reply = mended
    return reply


def _restyled(scorer: ByRule, passes: Accepts, text: str) -> Iterator[str]:
    """All the words of `text`: as they are, plainer, in another case, or with what a rule says to add."""
    plain = _EMOJI.sub("", without_markdown(text))
    yield from (text, without_markdown(text), _EMOJI.sub("", text), plain)
    lines = (line.strip() for line in plain.splitlines() if line.strip())
    yield " ".join(line + "." * line[-1].isalnum() for line in lines)
    # A change of case would also slip past a ban on a word or a key, so the rule must be seen to ask for it.
    if not passes(_blanked(text)):
        yield from (recased for recased in (text.lower(), text.upper()) if passes(_blanked(recased)))
    for part in scorer.rule.parts:
        text = part.with_own_text(text) if isinstance(part, Predicate) else text
    yield text


def _blanked(text: str) -> str:
    """A text of the same form. If a rule judges it otherwise, the rule minds the words themselves."""
    return re.sub(r"\w", lambda letter: "X" if letter[0].isupper() else "x", text)
