"""The rules `brackets`, `json` and `python`."""

import ast
import json
import keyword
import re
import warnings
from abc import abstractmethod
from collections.abc import Iterator
from typing import NoReturn

from rasteer.tasks.rules.base import Rule
from rasteer.tasks.rules.scanning import balance, enter, is_balanced, statement_length

_FENCED = re.compile(r"```(?:(?P<tag>[\w+#-]*)[ \t]*\r?\n)?(?P<code>.*?)(?:```|\Z)", re.DOTALL)
_FENCE_LINE = re.compile(r"^[ \t]*```", re.MULTILINE)


class CodeRule(Rule):
    """Finds the code in an output, which may be fenced, and leaves the rest to its subclasses."""

    tags: tuple[str, ...] = ()

    def passes(self, prompt: str, output: str) -> bool:
        before, start, end, _ = self._locate(prompt, output)
        code = output[start:end]
        return bool((before + code).strip()) and self._is_valid(before, code)

    def mend(self, prompt: str, output: str) -> str | None:
        """A passing output that starts like `output` for as long as it can; None if the rule knows none."""
        if self.passes(prompt, output):
            return output
        before, start, end, _ = self._locate(prompt, output)
        mended = (output[:start] + code + output[end:] for code in self._mends(before, output[start:end]))
        return next((candidate for candidate in mended if self.passes(prompt, candidate)), None)

    def clip(self, prompt: str, output: str) -> str:
        before, _, end, fence_end = self._locate(prompt, output)
        # A chat reply ends by itself, so all of it counts, or all of its fenced block.
        return output[: self._length(before, output[:end]) if before else fence_end]

    def _locate(self, prompt: str, output: str) -> tuple[str, int, int, int]:
        """The text that the code continues, and where in `output` it starts, ends, and its fence ends."""
        fences = list(_FENCE_LINE.finditer(prompt))
        if len(fences) % 2:
            end = len(output.partition("```")[0])
            return prompt, 0, end, end
        has_fence = output.lstrip().startswith("```") or (not prompt and self._is_fenced_reply(output))
        if not has_fence:
            return prompt, 0, len(output), len(output)
        blocks = list(_FENCED.finditer(output))
        block = next((fenced for fenced in blocks if (fenced["tag"] or "").lower() in self.tags), blocks[0])
        return "", block.start("code"), block.end("code"), block.end()

    def _is_fenced_reply(self, output: str) -> bool:
        # Backticks in the middle of a line may be inside a string of unfenced code.
        return bool(_FENCE_LINE.search(output) or re.search(r"```\w*\n", output))

    @abstractmethod
    def _is_valid(self, prompt: str, code: str) -> bool: ...

    def _mends(self, prompt: str, code: str) -> Iterator[str]:
        yield balance(prompt, code)

    def _length(self, prompt: str, code: str) -> int:
        return statement_length(prompt, code)


class Brackets(CodeRule):
    """Every bracket that is open is closed by its own kind, and nothing else is closed."""

    name = "brackets"

    def _is_valid(self, prompt: str, code: str) -> bool:
        return is_balanced(prompt, code)


def refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_STRICT_JSON = json.JSONDecoder(parse_constant=refuse_constant, parse_int=str)
_STRING_OR_TRAILING_COMMA = re.compile(r'("(?:\\.|[^"\\])*")|,(?=\s*[\]}])')
_SURPLUS = re.compile(r"(?:\s*[\]})])*(?:[ \t]*\r?\n)?")


def without_trailing_commas(text: str) -> str:
    return _STRING_OR_TRAILING_COMMA.sub(r"\1", text)


class Json(CodeRule):
    """The output finishes the value that the prompt leaves open, or is a whole value itself."""

    name = "json"
    tags = ("json",)

    def _is_valid(self, prompt: str, code: str) -> bool:
        end = self._value_length(prompt, code)
        return end is not None and not code[end:].strip()

    def _mends(self, prompt: str, code: str) -> Iterator[str]:
        opening = self.opening(prompt)
        body = code.rstrip()
        for attempt in (code, body + '"' + code[len(body) :]):
            text = without_trailing_commas(opening + balance(opening, attempt))
            if text.startswith(opening):
                yield text[len(opening) :]
        if (end := self._value_length(prompt, code)) is not None:
            yield code[:end]

    def _length(self, prompt: str, code: str) -> int:
        end = self._value_length(prompt, code)
        if end is None:
            return statement_length(self.opening(prompt), code)
        # Closers straight after the value are the model's mistake, not text that runs on.
        surplus = _SURPLUS.match(code, end)
        return surplus.end() if surplus else end

    def opening(self, prompt: str) -> str:
        """The start of the value, as far as the prompt holds it."""
        scanner, _, _ = enter(prompt, "")
        return next((prompt[position:] for position, _ in scanner.opened if prompt[position] != "("), "")

    def _value_length(self, prompt: str, code: str) -> int | None:
        opening = self.opening(prompt)
        text = opening + code
        try:
            _, end = _STRICT_JSON.raw_decode(text, len(text) - len(text.lstrip()))
        except (ValueError, RecursionError):
            return None
        return max(end - len(opening), 0)


_LINES_OF_CONTEXT = 40
_LABEL_END = re.compile(r": ?|>>> |`|^\s*\d+[.)] ")
_BLOCK_HEADER = re.compile(r"^[ \t]*(?:async |def |class |if |for |while |with )[^\n]*:\s*\n\Z", re.MULTILINE)
_PROSE = re.compile(r"([A-Za-z']+),? [A-Za-z][^=(\[{]*")
_CLAUSE_HEADS = {"elif": "if 1: pass", "else": "if 1: pass", "except": "try: pass", "finally": "try: pass"}


class Python(CodeRule):
    """The code parses. Nothing is run."""

    name = "python"
    tags = ("python", "py", "python3")

    def _is_valid(self, prompt: str, code: str) -> bool:
        if not prompt:
            return _parses(_in_context(code))
        # Prose such as "Example #2: f(1" would parse, as a name and a comment.
        prompt = re.sub(r"(?<= )#(?=\d)", "_", prompt)
        fragments = ((prompt + code)[start:] for start in _code_starts(prompt, code))
        return any(fragment.strip() and _is_code(fragment) for fragment in fragments)


def _code_starts(prompt: str, code: str) -> Iterator[int]:
    """Where the Python may start: at the statement in progress, after a label there, or further up."""
    scanner, start, _ = enter(prompt, code)
    line = prompt[start : scanner.opened[0][0] if scanner.opened else None]
    if not line.strip() and (header := _BLOCK_HEADER.search(prompt, 0, start)) and _is_code(header.group()):
        start, line = header.start(), ""
    yield start
    yield from (start + label.end() for label in _LABEL_END.finditer(line))
    prose = _PROSE.fullmatch(line)
    if prose and not keyword.iskeyword(prose[1]) and not scanner.opened and code.startswith("\n"):
        yield len(prompt)
    earlier = [0, *(newline.end() for newline in re.finditer("\n", prompt[: max(start - 1, 0)]))]
    yield from reversed(earlier[-_LINES_OF_CONTEXT:])


def _is_code(fragment: str) -> bool:
    return _parses(_in_context(_finished(fragment)))


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def _in_context(fragment: str) -> str:
    """A fragment from the middle of a program, under the lines that it presumes."""
    first = next((line for line in fragment.splitlines() if line.strip()), "")
    indent, word = _indent(first), re.split(r"\W", first.strip())[0]
    head = f"{indent}{_CLAUSE_HEADS[word]}\n" if word in _CLAUSE_HEADS else ""
    return ("if 1:\n" if indent else "") + head + fragment


def _finished(fragment: str) -> str:
    """A fragment that was clipped after a block's header or a decorator, with what must follow it."""
    scanner, start, _ = enter(fragment, "")
    statement = fragment[start:]
    indent = _indent(statement.lstrip("\n"))
    if statement.lstrip().startswith("@"):
        return f"{fragment}\n{indent}def f(): pass"
    if not scanner.last or scanner.last.group() != ":":
        return fragment
    word = re.split(r"\W", statement.strip())[0]
    body = "case _: pass" if word == "match" else "pass"
    return f"{fragment}\n{indent} {body}" + (f"\n{indent}finally: pass" if word == "try" else "")


def _parses(source: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
