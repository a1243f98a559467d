"""Closing brackets at the ends of statements in real Python."""

import os
import random
import re
import sysconfig
import textwrap
import tokenize
from collections import Counter
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

from rasteer.errors import InputError
from rasteer.storage import expanded
from rasteer.tasks.built_in.mining import LineEnd, find_endings
from rasteer.tasks.files import PathLike
from rasteer.tasks.rows import Prompt, Row

MAX_CONTEXT = 250
ROWS_PER_GROUP = {"train": 400, "dev": 160, "test": 80}
# Models seldom fail the first two groups, whose rows are there to stay right.
_SHARES = {"1-closer": 0.15, "2-closers": 0.35, "later-line": 1.5}
# Most later lines hold one closer, which is as easy. They get only part of their group.
_LONE_SHARE = 1 / 3

# Tokenizing is slow, so a definition is tokenized only if it matches the hint of a group that is not full.
_HINTS = {
    "1-closer": re.compile(r"[)\]}]:?\n"),
    "2-closers": re.compile(r"(\)\)|\]\]|\}\}):?\n"),
    "3-or-more": re.compile(r"(\)\)\)|\]\]\]|\}\}\}):?\n"),
    "mixed-kinds": re.compile(r"(\)[\]}]|\][)}]|\}[)\]])[)\]}]*:?\n"),
    "later-line": re.compile(r"[,(\[{]\n"),
}
_DEFINITION = re.compile(r"\n(?=[ \t]*(?:async def|def|class) \w)")
_FILE_SPLITS = ("train", "test", "dev", "train", "train")
_NOT_OWN_CODE = frozenset(("site-packages", "dist-packages", "node_modules", "venv", "__pycache__"))
# Some installs lack these parts of the standard library, and others fill them with generated tables.
_NOT_LIBRARY_CODE = _NOT_OWN_CODE | {"test", "tests", "idlelib", "lib2to3", "encodings", "pydoc_data"}
_MAX_FILES = 2_000
_MAX_FILE_BYTES = 1_000_000
_MAX_DEFINITION = 20_000


def code_closers(seed: int, source_folder: PathLike | None = None) -> list[Row]:
    """Rows from the standard library or from `source_folder`. No file is in two splits."""
    root = expanded(source_folder or sysconfig.get_path("stdlib"))
    if not root.is_dir():
        raise InputError(f"{root}: no such folder. code-closers needs a folder of Python files.")
    generator = random.Random(seed)
    files = _python_files(root, _NOT_OWN_CODE if source_folder else _NOT_LIBRARY_CODE)
    files = generator.sample(files, min(len(files), _MAX_FILES))
    rows: dict[str, Row] = {}
    for split in ROWS_PER_GROUP:
        in_split = [path for path, dealt in zip(files, cycle(_FILE_SPLITS)) if dealt == split]
        definitions = [definition for path in in_split for definition in _definitions(root, path)]
        generator.shuffle(definitions)
        _add_rows(rows, definitions, split, generator)
    if not rows:
        raise InputError(f"{root} holds no Python statement that ends in a closing bracket.")
    return sorted(rows.values(), key=lambda row: list(_HINTS).index(row.group))


def _python_files(root: Path, skipped: frozenset[str]) -> list[Path]:
    files = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if name not in skipped and not name.startswith(".")]
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    return sorted(files)


def _definitions(root: Path, path: Path) -> Iterator[tuple[str, str, int]]:
    """A file cut before each def and class, as (code, file name, first line). None, if it is unreadable."""
    try:
        if not path.is_file() or path.stat().st_size > _MAX_FILE_BYTES:
            return
        with tokenize.open(path) as file:
            source = file.read()
    except (OSError, SyntaxError, UnicodeError):
        return
    name, line = path.relative_to(root).as_posix(), 1
    for code in _cut(source):
        yield (code + "\n")[:_MAX_DEFINITION], name, line
        line += code.count("\n") + 1


def _cut(source: str) -> Iterator[str]:
    """A def inside a triple-quoted string is no place to cut."""
    pending, quotes = [], 0
    for piece in _DEFINITION.split(source):
        pending.append(piece)
        quotes += piece.count('"""') + piece.count("'''")
        if quotes % 2 == 0:
            yield "\n".join(pending)
            pending = []
    if pending:
        yield "\n".join(pending)


def _add_rows(
    rows: dict[str, Row], definitions: list[tuple[str, str, int]], split: str, generator: random.Random
) -> None:
    """Fill the split's groups. `rows` is keyed by the statement, so that no statement is used twice."""
    room = Counter({group: round(ROWS_PER_GROUP[split] * _SHARES.get(group, 1)) for group in _HINTS})
    lone_room = round(_LONE_SHARE * room["later-line"])
    for code, name, first_line in definitions:
        if not any(room[group] and hint.search(code) for group, hint in _HINTS.items()):
            continue
        endings = list(find_endings(code))
        generator.shuffle(endings)
        taken: Counter[str] = Counter()
        for ending in endings:
            group, key = _group(ending), ending.statement.strip()
            # Where there is code to spare, taking little from each definition keeps the rows varied.
            has_given_enough = taken[group] >= 2 and len(definitions) > 1000
            if has_given_enough or not room[group] or key in rows or len(ending.statement) > MAX_CONTEXT:
                continue
            if group == "later-line" and len(ending.closers) == 1:
                if not lone_room:
                    continue
                lone_room -= 1
            wrong = tuple(closers + ending.follower for closers in _wrong_closers(ending.closers, generator))
            prompt, where = Prompt(_context(ending, generator)), f"{name}, line {first_line + ending.line}"
            rows[key] = Row(prompt, ending.closers + ending.follower, wrong, group, split, where)
            room[group] -= 1
            taken[group] += 1


def _group(ending: LineEnd) -> str:
    if ending.opens_on_earlier_line:
        return "later-line"
    if len(set(ending.closers)) > 1:
        return "mixed-kinds"
    return {1: "1-closer", 2: "2-closers"}.get(len(ending.closers), "3-or-more")


def _context(ending: LineEnd, generator: random.Random) -> str:
    """The statement alone and stripped, or as it stands below a few of the statements before it."""
    if generator.random() < 0.25:
        # The closers hold the last line's indentation in place while the margin is removed.
        return textwrap.dedent(ending.statement + ending.closers).removesuffix(ending.closers).lstrip()
    context, wanted = ending.statement, generator.randint(60, 160)
    for earlier in reversed(ending.before):
        if len(context) >= wanted or len(earlier + context) > MAX_CONTEXT:
            break
        context = earlier + context
    return context


def _wrong_closers(closers: str, generator: random.Random) -> list[str]:
    """One too many, one too few, and the same number with one of another kind."""
    index = generator.randrange(len(closers))
    others = [kind for kind in ")]}" if kind != closers[index]]
    other_kind = closers[:index] + generator.choices(others, [3, 1])[0] + closers[index + 1 :]
    return [wrong for wrong in (closers + closers[-1], closers[:-1], other_kind) if wrong]
