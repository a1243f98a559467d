"""Finds the statements in Python code that end in closing brackets."""

import tokenize
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from tokenize import TokenInfo

_LAYOUT = (tokenize.NL, tokenize.COMMENT, tokenize.INDENT, tokenize.DEDENT)
_STATEMENTS_BEFORE = 6


@dataclass(frozen=True)
class LineEnd:
    """`before` + `statement` + `closers` + `follower` is a stretch of the code; `line` counts from 0.

    Only at a statement's end does the text before settle how many closers are due.
    """

    before: list[str]
    statement: str
    closers: str
    follower: str
    opens_on_earlier_line: bool
    line: int


def find_endings(code: str) -> Iterator[LineEnd]:
    lines = [line + "\n" for line in code.split("\n")[:-1]]
    starts: list[int] = []
    for tokens in _statements(lines):
        starts.append(tokens[0].start[0] - 1)
        last = tokens[-1].end[0] - 1
        head = lines[last].removesuffix("\n").removesuffix(":")
        code_tokens = tokens[:-1] if tokens[-1].string == ":" else tokens
        closers = head[len(head.rstrip(")]}")) :]
        # The brackets that end the line may be in a comment, and not the statement's own.
        if not closers or not _ends_line(tokens[-1], lines[last]):
            continue
        if "".join(token.string for token in code_tokens[-len(closers) :]) != closers:
            continue
        if (opener := _last_outer_opener(code_tokens)) is None:
            continue
        yield LineEnd(
            before=["".join(lines[a:b]) for a, b in pairwise(starts[-_STATEMENTS_BEFORE - 1 :])],
            statement="".join(lines[starts[-1] : last]) + head.removesuffix(closers),
            closers=closers,
            follower=lines[last][len(head) :],
            opens_on_earlier_line=opener.start[0] - 1 < last,
            line=last,
        )


def _statements(lines: list[str]) -> Iterator[list[TokenInfo]]:
    """The tokens of each statement, as far as the code can be tokenized."""
    # Without their indentation, lines from the middle of a file tokenize like any others.
    stripped = (line.lstrip(" \t") for line in lines)
    tokens: list[TokenInfo] = []
    try:
        for token in tokenize.generate_tokens(lambda: next(stripped, "")):
            if token.type == tokenize.ERRORTOKEN:
                return
            if token.type == tokenize.NEWLINE and tokens:
                yield tokens
                tokens = []
            elif token.type not in (*_LAYOUT, tokenize.NEWLINE):
                tokens.append(token)
    except (tokenize.TokenError, SyntaxError, UnicodeError):
        return


def _ends_line(token: TokenInfo, line: str) -> bool:
    return token.end[1] == len(line.lstrip(" \t")) - 1


def _last_outer_opener(tokens: list[TokenInfo]) -> TokenInfo | None:
    """The opener that the statement's last closer matches; None if the brackets do not pair up."""
    opened, matched = [], None
    for token in tokens:
        if token.type == tokenize.OP and token.string in "([{":
            opened.append(token)
        elif token.type == tokenize.OP and token.string in ")]}":
            matched = opened.pop() if opened else None
            if matched is None or matched.string + token.string not in ("()", "[]", "{}"):
                return None
    return matched
