import re
import statistics
from collections import Counter, defaultdict

import pytest

from rasteer.errors import InputError
from rasteer.tasks import SPLITS, load_rule, load_task


@pytest.fixture(scope="module")
def closers():
    return load_task("code-closers")


@pytest.mark.parametrize("name", ["parens", "arithmetic"])
def test_generated_sizes(name):
    task = load_task(name)
    counts = Counter((row.group, row.split) for row in task.rows)
    assert [[counts[group, split] for split in SPLITS] for group in task.groups] == [[350, 150, 150]] * 4
    assert len({row.prompt.text for row in task.rows}) == len(task.rows)
    assert load_task(name).hash == task.hash != load_task(name, seed=1).hash


def test_parens_recipe():
    for row in load_task("parens").rows:
        assert re.fullmatch(r"#print the string (\d{3})\nprint\((str\()*\1", row.prompt.text)
        assert row.answer == ")" * row.prompt.text.count("(") == ")" * int(row.group[0])


def test_arithmetic_is_right():
    for row in load_task("arithmetic").rows:
        left, operator, right, equals = row.prompt.text.split(" ")
        assert (operator, equals) == (row.group, "=")
        assert row.answer == f" {eval(left + operator + right):g}"
        assert 0 <= int(row.answer) <= 999


def test_code_closers_shape(closers):
    assert closers.groups == ["1-closer", "2-closers", "3-or-more", "mixed-kinds", "later-line"]
    counts = Counter((row.group, row.split) for row in closers.rows)
    assert len(counts) == 15 and max(counts.values()) == 600
    later = [row for row in closers.rows if row.group == "later-line" and row.split == "train"]
    assert sum(len(row.answer.rstrip(":\n")) == 1 for row in later) == 200
    lengths = [len(row.prompt.text) for row in closers.rows]
    assert 70 < statistics.median(lengths) < 130 and max(lengths) <= 250
    assert sum("\n" not in row.prompt.text for row in closers.rows) > 100
    assert closers.warnings == ()


def test_code_closers_are_split_by_file(closers):
    splits = defaultdict(set)
    for row in closers.rows:
        splits[row.where.split(",")[0]].add(row.split)
    assert {len(found) for found in splits.values()} == {1}


@pytest.mark.parametrize("name", ["brackets", "python"])
def test_only_the_answer_closes_the_code(closers, name):
    rule = load_rule(name)
    rows = closers.rows[::3]
    assert [row.where for row in rows if not rule.passes(row.prompt.text, row.answer)] == []
    assert [row.where for row in rows if rule.passes(row.prompt.text, row.distractors[0])] == []
    for row in rows:
        assert 2 <= len(row.distractors) <= 3
        assert len({text.lstrip(")]}") for text in (row.answer, *row.distractors)}) == 1


def test_code_closers_from_a_folder(tmp_path):
    code = 'a = f(g(x))\nb = ")"  # (c)\nif d[e(1)]:\n    h = [\n        1,\n    ]\n'
    (tmp_path / "good.py").write_text(code)
    (tmp_path / "broken.py").write_bytes(b"x = \xff(\n")
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv" / "other.py").write_text("other(1)\n")
    task = load_task("code-closers", source_folder=tmp_path)
    assert [(row.group, row.answer, row.where) for row in task.rows] == [
        ("2-closers", "))\n", "good.py, line 1"),
        ("mixed-kinds", ")]:\n", "good.py, line 3"),
        ("later-line", "]\n", "good.py, line 6"),
    ]
    assert load_task("code-closers", source_folder=tmp_path).hash == task.hash


def test_bad_source_folders(tmp_path):
    for name, folder, message in [
        ("code-closers", tmp_path, "holds no Python"),
        ("code-closers", tmp_path / "absent", "no such folder"),
        ("parens", tmp_path, "only to the built-in task code-closers"),
    ]:
        with pytest.raises(InputError, match=message):
            load_task(name, source_folder=folder)
