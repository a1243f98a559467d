"""Follows brackets through code that may have prose before it, and may stop anywhere."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

CLOSER_OF = {"(": ")", "[": "]", "{": "}"}

# An apostrophe after a letter is prose, unless the letter is a string prefix. `//` is a comment only where
# Python could not mean division. A string that is never closed ends with its line.
_TOKEN = re.compile(
    r"""
      (?P<string> "{3}(?:\\.|[^\\])*?(?:"{3}|\\?\Z) | (?i:[rbfu]{0,2})'{3}(?:\\.|[^\\])*?(?:'{3}|\\?\Z)
                | "(?:\\.|[^"\\\n])*"? | (?:(?<!\w)|\b(?i:[rbfu]|[rbf]{2}))'(?:\\.|[^'\\\n])*'? )
    | (?P<comment> (?:^[ \t]*|(?<=[;,{}(\[])[ \t]*)//[^\n]* | /\*.*?\*/ | (?:^\#|\#(?!\d))[^\n]* )
    | (?P<smiley> (?<=[A-Za-z.!?,][ ]):-?[()](?=[ ][A-Za-z]|$) )
    | (?P<open> [(\[{] ) | (?P<close> [)\]}] ) | (?P<newline> \n ) | (?P<other> \w+ | \S )
    """,
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_INDENT = re.compile(r"[ \t]*")
_CARRIES_ON = re.compile(r"[)\]},]|[+*/%|&.] ?[\w(]|(?:and|or)\b")


@dataclass
class Scanner:
    """The brackets that are open after the tokens fed so far, as (position, indentation of its line)."""

    text: str
    opened: list[tuple[int, int]] = field(default_factory=list)
    line_start: int = 0
    last: re.Match[str] | None = None
    on_new_line: bool = False

    def tokens(self) -> Iterator[re.Match[str]]:
        """Each token of code. The state describes the text before it; callers `feed` brackets themselves."""
        for token in _TOKEN.finditer(self.text):
            if token.lastgroup == "newline":
                self.on_new_line = self.last is not None and self.last.group() != "\\"
                self.line_start = token.end()
            elif token.lastgroup not in ("comment", "smiley"):
                yield token
                self.last, self.on_new_line = token, False

    @property
    def due(self) -> str:
        """The closers that would close everything, innermost first."""
        return "".join(CLOSER_OF[self.text[position]] for position, _ in reversed(self.opened))

    def feed(self, token: re.Match[str]) -> bool:
        """Open or close a bracket. False, with no change, for a closer that is not the one due."""
        if token.lastgroup == "open":
            self.opened.append((token.start(), self._indent()))
        elif token.lastgroup == "close":
            if not self.opened or CLOSER_OF[self.text[self.opened[-1][0]]] != token.group():
                return False
            self.opened.pop()
        return True

    def starts_statement(self, token: re.Match[str]) -> bool:
        """Whether `token` begins a line that reads as a fresh start, whatever is still open."""
        if not self.on_new_line or self.last is None:
            return False
        if not self.opened:
            return True
        position, indent = self.opened[-1]
        unfinished = ",([{+*=%|&" + (":;}" if self.text[position] == "{" else "")
        return not (
            self._indent() > indent
            or self.last.group() in unfinished
            or _CARRIES_ON.match(self.text, token.start())
        )

    def _indent(self) -> int:
        indent = _INDENT.match(self.text, self.line_start)
        return len(indent.group()) if indent else 0


def enter(prompt: str, output: str) -> tuple[Scanner, int, Iterator[re.Match[str]]]:
    """Scan past the prompt: the scanner, where the last statement starts, and the tokens still to come.

    The prompt is not the model's doing, so its stray closers, and brackets that earlier statements or
    prose left open, are forgiven.
    """
    scanner = Scanner(prompt + output)
    tokens, start = scanner.tokens(), 0
    for token in tokens:
        in_prompt = token.start() < len(prompt)
        if scanner.starts_statement(token) and (in_prompt or (prompt.endswith("\n") and not scanner.opened)):
            scanner.opened.clear()
            start = min(scanner.line_start, len(prompt))
        if not in_prompt:
            return scanner, start, chain([token], tokens)
        scanner.feed(token)
    return scanner, start, tokens


def is_balanced(prompt: str, output: str) -> bool:
    scanner, _, tokens = enter(prompt, output)
    return all(scanner.feed(token) for token in tokens) and not scanner.opened


def statement_length(prompt: str, output: str) -> int:
    """How much of `output` belongs to the statement in progress, with the newline that ends it."""
    scanner, _, tokens = enter(prompt, output)
    broken = False
    for token in tokens:
        end = scanner.last.end() - len(prompt) if scanner.last else 0
        is_over = scanner.starts_statement(token) or (broken and scanner.on_new_line)
        if is_over and (end > 0 or scanner.opened):
            return _line_end(output, max(end, 0))
        broken |= not scanner.feed(token)
    end = scanner.last.end() - len(prompt) if scanner.last else 0
    return _line_end(output, end) if end > 0 else len(output)


def _line_end(text: str, position: int) -> int:
    return text.find("\n", position) + 1 or len(text)


def balance(prompt: str, output: str) -> str:
    """`output` with missing closers added, wrong ones replaced, and surplus ones dropped."""
    scanner, _, tokens = enter(prompt, output)
    edits: list[tuple[int, int, str]] = []
    for token in tokens:
        if scanner.opened and scanner.starts_statement(token):
            edits.append(_close_all(scanner, len(prompt)))
        if not scanner.feed(token):
            due = scanner.due
            closers = due[: due.find(token.group()) + 1 or 1]
            del scanner.opened[len(due) - len(closers) :]
            edits.append((token.start(), token.end(), closers))
    if scanner.opened:
        edits.append(_close_all(scanner, len(prompt)))
    pieces, position = [], len(prompt)
    for start, end, replacement in edits:
        pieces += [scanner.text[position:start], replacement]
        position = end
    return "".join(pieces) + scanner.text[position:]


def _close_all(scanner: Scanner, earliest: int) -> tuple[int, int, str]:
    """An edit that closes everything after the last code, but before a final colon or semicolon."""
    due, last = scanner.due, scanner.last
    position = earliest
    if last:
        before_mark = last.group() in (":", ";") and not (last.group() == ";" and due[0] == "}")
        position = max(earliest, last.start() if before_mark else last.end())
    scanner.opened.clear()
    return position, position, due
