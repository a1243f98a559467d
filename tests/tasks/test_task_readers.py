"""Every reader, on files as people save them."""

import csv
import datetime
import gzip
import io
import json
import subprocess
import sys
import tracemalloc

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plain import load_prompts

from rasteer.errors import InputError
from rasteer.tasks import files, limits, load_keep, load_task, read_text, row_to_record
from rasteer.tasks.readers import json_rows

HEADER = ["prompt", "answer", "group", "split"]
ROWS = [
    ["Café costs, in €; about", " 1.50", "price", "train"],
    ['say("hi")\n\tprint(str(1', "))", "code", "dev"],
    ["  agent ", "007", "name", "test"],
    ["if x:\n", "    ", "code", "train"],
]
TEXT_FORMATS = ["jsonl", "json", "csv", "tsv"]
FORMATS = [*TEXT_FORMATS, "xlsx", "parquet"]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)


def as_text(kind, header=HEADER, rows=ROWS, delimiter=None):
    records = [dict(zip(header, row, strict=False)) for row in rows]
    if kind == "jsonl":
        return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    if kind == "json":
        return json.dumps(records, indent=1, ensure_ascii=False)
    text = io.StringIO()
    delimiter = delimiter or {"csv": ",", "tsv": "\t"}[kind]
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def save_book(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def save(folder, kind, header=HEADER, rows=ROWS):
    path = folder / f"rows.{kind}"
    if kind == "xlsx":
        return save_book(path, Sheet=[header, *rows])
    if kind == "parquet":
        pq.write_table(pa.table({name: [row[i] for row in rows] for i, name in enumerate(header)}), path)
        return path
    return write(path, as_text(kind, header, rows))


def write(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


def cells(source):
    return [[row.prompt.text, row.answer, row.group, row.split] for row in load_task(source).rows]


def answers(source):
    return [row.answer for row in load_task(source).rows]


@pytest.mark.parametrize("kind", FORMATS)
class TestEveryFormat:
    def test_a_leading_tilde_is_the_home_folder_or_part_of_a_name(self, tmp_path, monkeypatch, kind):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HOME", str(tmp_path))
        save(tmp_path, kind).rename(f"~rows.{kind}")
        assert cells(f"~rows.{kind}") == cells(f"~/~rows.{kind}") == ROWS

    def test_clean_file(self, tmp_path, kind):
        assert cells(save(tmp_path, kind)) == ROWS

    def test_named_txt(self, tmp_path, kind):
        path = save(tmp_path, kind).rename(tmp_path / "rows.txt")
        assert cells(path) == ROWS
        assert [prompt.text for prompt, _ in load_prompts(path)] == [row[0] for row in ROWS]
        assert [row.answer for row in load_keep(path)] == [row[1] for row in ROWS]

    def test_header_case_and_spaces(self, tmp_path, kind):
        assert cells(save(tmp_path, kind, ["Prompt ", " ANSWER", "Group", " split "])) == ROWS

    def test_blank_rows(self, tmp_path, kind):
        blank = [None] * 4
        assert cells(save(tmp_path, kind, rows=[blank, *ROWS[:2], blank, *ROWS[2:], blank])) == ROWS

    def test_whole_numbers(self, tmp_path, kind):
        assert answers(save(tmp_path, kind, HEADER[:2], [["a", 66], ["b", 0]])) == ["66", "0"]

    def test_prompts_need_no_answers(self, tmp_path, kind):
        path = save(tmp_path, kind, ["prompt"], [["a, b"], [" c"]])
        assert [prompt.text for prompt, _ in load_prompts(path)] == ["a, b", " c"]
        with pytest.raises(InputError, match="there is no answer"):
            load_task(path)

    def test_empty_file(self, tmp_path, kind):
        with pytest.raises(InputError, match=f"rows.{kind} is empty"):
            load_task(write(tmp_path / f"rows.{kind}", ""))

    def test_header_alone(self, tmp_path, kind):
        with pytest.raises(InputError, match="holds no rows"):
            load_task(save(tmp_path, kind, rows=[]))

    def test_empty_answer(self, tmp_path, kind):
        with pytest.raises(InputError, match=rf"rows.{kind}, .*(row|line) [23]\b.*: the answer is empty"):
            load_task(save(tmp_path, kind, HEADER[:2], [["a", "b"], ["c", ""]]))

    @pytest.mark.parametrize("lost", [12, 20])
    def test_cut_off(self, tmp_path, kind, lost):
        path = save(tmp_path, kind)
        path.write_bytes(path.read_bytes()[:-lost])
        with pytest.raises(InputError, match="cut off"):
            load_task(path)

    def test_file_size_limit(self, tmp_path, kind, monkeypatch):
        monkeypatch.setattr(limits, "MAX_FILE_BYTES", 50)
        with pytest.raises(InputError, match="over the limit"):
            load_task(save(tmp_path, kind))

    @seeded
    @given(st.data())
    def test_any_text_comes_back(self, tmp_path_factory, kind, data):
        # Tables cannot tell a carriage return from a line ending, and in Excel "=" starts a formula.
        characters = st.sampled_from(" \t\n,;|\"'[]{}\\#é€😀a1.")
        text = st.text(characters, min_size=1, max_size=12)
        rows = data.draw(
            st.lists(st.tuples(text, text, st.just("g"), st.just("dev")), min_size=1, max_size=4)
        )
        assert cells(save(tmp_path_factory.mktemp("any"), kind, rows=rows)) == [list(row) for row in rows]

    @seeded
    @given(st.integers(0, 10_000), st.integers(0, 8), st.binary(max_size=4))
    def test_damage_gives_rows_or_a_message(self, tmp_path_factory, kind, position, lost, noise):
        path = save(tmp_path_factory.mktemp("damage"), kind)
        content = path.read_bytes()
        position %= len(content)
        path.write_bytes(content[:position] + noise + content[position + lost :])
        try:
            assert load_task(path).rows
        except InputError as error:
            assert path.name in str(error)


@pytest.mark.parametrize("kind", TEXT_FORMATS)
class TestEveryTextFormat:
    @pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
    @pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
    def test_encodings_and_line_endings(self, tmp_path, kind, encoding, newline):
        assert cells(write(tmp_path / f"rows.{kind}", as_text(kind).replace("\n", newline), encoding)) == ROWS

    @pytest.mark.parametrize("name", ["rows.{}.gz", "rows"])
    def test_gzip(self, tmp_path, kind, name):
        path = tmp_path / name.format(kind)
        path.write_bytes(gzip.compress(as_text(kind).replace("\n", "\r\n").encode("utf-8-sig")))
        assert cells(path) == ROWS

    def test_other_encodings_are_not_guessed(self, tmp_path, kind):
        with pytest.raises(InputError, match=r"line \d: this is not UTF-8"):
            load_task(write(tmp_path / f"rows.{kind}", as_text(kind), "cp1252"))

    def test_markdown_fence(self, tmp_path, kind):
        assert cells(write(tmp_path / f"rows.{kind}", f"```{kind}\n{as_text(kind)}\n```\n")) == ROWS

    def test_long_rows(self, tmp_path, kind):
        assert answers(save(tmp_path, kind, HEADER[:2], [["x" * 500_000, "y"]])) == ["y"]
        with pytest.raises(InputError, match="longer than the limit"):
            load_task(save(tmp_path, kind, HEADER[:2], [["x" * (limits.MAX_ROW_CHARACTERS + 1), "y"]]))

    def test_memory_does_not_grow_with_the_file(self, tmp_path, kind):
        def peak(count):
            rows = [[f"p{n}", "a", "x" * 100_000] for n in range(count)]
            path = save(tmp_path, kind, ["prompt", "answer", "notes"], rows)
            tracemalloc.start()
            load_task(path)
            size = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            return size

        assert peak(150) < peak(30) + 2_000_000


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("title", ["", 'My "prompt, answer" list\n\n', "sep=;\n", "Prompt\n"])
def test_delimiters_and_titles(tmp_path, delimiter, title):
    assert cells(write(tmp_path / "rows.csv", title + as_text("csv", delimiter=delimiter))) == ROWS


def test_spaces_after_delimiters_are_padding_if_the_header_has_them(tmp_path):
    assert answers(write(tmp_path / "a.csv", 'prompt, answer\na, b\nc, " d, e"\n')) == ["b", " d, e"]
    assert answers(write(tmp_path / "a.csv", "prompt,answer\na, b\n")) == [" b"]
    assert answers(write(tmp_path / "a.csv", "prompt, answer\na,b\nc, d\n")) == ["b", " d"]


@pytest.mark.parametrize(
    ("piece", "message"), [(b"\n", "10,000,000 lines"), (b"{},", "line 2: the row is longer than the limit")]
)
def test_a_small_gzip_file_that_unpacks_to_much_is_refused(tmp_path, piece, message):
    start = gzip.compress(b'{"prompt": "a", "answer": "b"}\n{"x": [')
    (tmp_path / "a.jsonl.gz").write_bytes(start + gzip.compress(piece * 1_000_000) * 11)
    with pytest.raises(InputError, match=message):
        load_task(tmp_path / "a.jsonl.gz")


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_files_joined_end_to_end(tmp_path, kind):
    text = as_text(kind, rows=ROWS[:2]) + "\ufeff" + as_text(kind, rows=ROWS[2:])
    assert cells(write(tmp_path / f"rows.{kind}", text)) == ROWS


def test_json_numbers_keep_their_text(tmp_path):
    text = "".join(f'{{"prompt": "a", "label": {number}, "id": 1}}\n' for number in ("1.50", "1e3", "-0"))
    assert answers(write(tmp_path / "rows.jsonl", text)) == ["1.50", "1e3", "-0"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", 'Title\n{"prompt": "a", "answer": "b"}', "line 1: the row is not valid JSON"),
        ("a.jsonl", '{"prompt": "a", "answer": "b"}\n[1]', "line 2: a row must look like"),
        ("a.jsonl", '{"prompt": "a", "answer": "b", "answer": "c"}', "given twice"),
        ("a.jsonl", '{"prompt": "a", "answer": "\\ud83d"}', "half of a Unicode character"),
        ("a.jsonl", '{"prompt": ' + "[" * 100 + "]" * 100 + "}", "nested deeper"),
        ("a.jsonl", '{"prompt": ' + "[" * 100_000, "nested deeper"),
        ("a.json", '[{"prompt": "a", "answer": "b"},', "line 1: the row is cut off"),
        ("a.csv", "prompt,answer\nf(a, b,)\n", "line 2: the row has 3 cells"),
        ("a.csv", 'prompt,answer\n"a" b,c\n', "line 2: text follows a cell's closing quote"),
        ("a.csv", "prompt,answer,Answer\na,b,c\n", "line 2: answer is given twice"),
        ("a.csv", "prompt,answer\na,\0\n", "line 2: .* NUL"),
        ("a.csv", "question,answer\na,b\n", "named prompt or messages.*'question,answer'"),
        ("a.txt", "Only prose.\n", "named prompt or messages"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_files(tmp_path, name, text, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load_task(write(tmp_path / name, text))


def test_bad_paths(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"{}")[:-3])
    for source, message in [
        (tmp_path, "is a folder"),
        (tmp_path / "no.csv", "no such file"),
        (tmp_path / "a.gz", "gzip file that is damaged"),
        ("paren", "Did you mean parens"),
        (7, "must be a path"),
    ]:
        with pytest.raises(InputError, match=message):
            load_task(source)


def test_a_gzip_file_is_measured_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    (tmp_path / "a.gz").write_bytes(gzip.compress(b" " * 1001))
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        load_task(tmp_path / "a.gz")


@pytest.mark.parametrize("nested", [False, True])
def test_a_value_that_parquet_stores_once_counts_in_every_row(tmp_path, monkeypatch, nested):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 1_000_000)
    prompt = [{"role": "user", "content": "x" * 10_000}] if nested else "x" * 10_000
    pq.write_table(pa.Table.from_pylist([{"prompt": prompt, "answer": "a"}] * 300), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="unpacked, holds 3 MB, over the limit of 1 MB"):
        load_task(tmp_path / "a.parquet")


@pytest.mark.parametrize("piece", range(1, 24))
def test_an_array_reads_alike_wherever_it_is_cut_into_pieces(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(json_rows, "_PIECE", piece)
    values = [{"a": [True, None, '\\é😀"', {}], "b": False}, "text", [], {"c": "-1.5e3"}]
    text = json.dumps(values, indent=1).replace('"-1.5e3"', "-1.5e3")
    path = write(tmp_path / "a.json", f"```json\n{text}\n```\n[]\n{text}")
    assert [value for value, _ in json_rows.read_json(path)] == values * 2
    with pytest.raises(InputError, match=r"line 2: the row is not valid JSON .* on line 9"):
        list(json_rows.read_json(write(path, text.replace('"b"', "b;"))))


def test_tables_may_leave_out_empty_last_cells(tmp_path):
    assert answers(write(tmp_path / "a.csv", "prompt,answer,group\na,b\nc,d,g\ne,f")) == ["b", "d", "f"]


def test_workbook_with_title_and_notes_sheet(tmp_path):
    shifted = [[None, *row] for row in [HEADER, *ROWS]]
    assert (
        cells(save_book(tmp_path / "a.xlsx", Notes=[["Instruction"]], Data=[["Conversations"], [], *shifted]))
        == ROWS
    )


def test_workbook_sheets_as_splits(tmp_path):
    first, second = [HEADER[:2], ["a", "b"]], [HEADER[:2], ["c", "d"]]
    assert [row[3] for row in cells(save_book(tmp_path / "a.xlsx", Train=first, Test=second))] == [
        "train",
        "test",
    ]
    with pytest.raises(InputError, match="several sheets"):
        load_task(save_book(tmp_path / "a.xlsx", Old=first, New=second))


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (1.5, "0.00", "1.50"),
        (7, "000", "007"),
        (0.1 + 0.2, "General", "0.3"),
        (-1234.5, "#,##0.0", "-1,234.5"),
        (0.25, "0%", "25%"),
        (datetime.date(2024, 1, 2), "yyyy-mm-dd", "2024-01-02"),
        (datetime.date(2024, 1, 2), "d-mmm", None),
        (3, '"$"0.00', "$3.00"),
        (0.125, "0.00", "0.13"),
        (3, "0.00E+00", None),
        ("#NAME?", "General", None),
    ],
)
def test_workbook_cells_read_as_shown(tmp_path, value, number_format, shown):
    book = openpyxl.Workbook()
    book.active.append(HEADER[:2])
    book.active.append(["a", value])
    book.active["B2"].number_format = number_format
    book.save(tmp_path / "a.xlsx")
    if shown:
        assert answers(tmp_path / "a.xlsx") == [shown]
    else:
        with pytest.raises(InputError, match=r"row 2: the answer .* Format the column as Text"):
            load_task(tmp_path / "a.xlsx")


def call(**arguments):
    calls = [{"type": "function", "function": {"name": "f", "arguments": arguments}}]
    return [{"role": "user", "content": "go"}, {"role": "assistant", "content": "", "tool_calls": calls}]


NESTED = [
    {"messages": call(city="Oslo"), "distractors": ["no", "1"]},
    {"messages": call(days=3), "distractors": ["never"]},
]


@pytest.mark.parametrize("kind", ["csv", "xlsx", "parquet"])
def test_lists_survive_a_trip_through_pandas(tmp_path, kind):
    path = tmp_path / f"a.{kind}"
    getattr(pd.DataFrame(NESTED), {"csv": "to_csv", "xlsx": "to_excel", "parquet": "to_parquet"}[kind])(path)
    assert load_task(path).hash == load_task(NESTED).hash


def test_data_frames(tmp_path):
    assert cells(pd.DataFrame(ROWS, columns=HEADER)) == ROWS
    assert answers(pd.DataFrame({"Prompt": ["a", None, "b"], "answer": [66, None, 7]})) == ["66", "7"]
    narrow = pd.DataFrame(
        {"prompt": ["a"], "answer": pd.array([0.1], "float32"), "distractors": [["x", "y"]]}
    )
    narrow.to_parquet(tmp_path / "a.parquet")
    for source in (tmp_path / "a.parquet", pd.read_parquet(tmp_path / "a.parquet")):
        [row] = load_task(source).rows
        assert (row.answer, row.distractors) == ("0.1", ("x", "y"))


def test_datasets():
    datasets = pytest.importorskip("datasets")
    assert load_task(datasets.Dataset.from_list(NESTED)).hash == load_task(NESTED).hash
    part = datasets.Dataset.from_dict({"prompt": list("abcde"), "label": [0, 1, 0, 1, 0]})
    part = part.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    assert answers(part.with_format("numpy"))[:2] == ["no", "yes"]
    named = load_task(datasets.DatasetDict(train=part, validation=part))
    assert [row.split for row in named.rows] == ["train"] * 5 + ["dev"] * 5
    assert load_task(datasets.DatasetDict(train=part)).hash == load_task(part).hash


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_plain_text(tmp_path, encoding, newline):
    text = '{"a": [1\n  x = \n \n\nBe kind, prompt, and brief\n'
    path = write(tmp_path / "a.txt", text.replace("\n", newline), encoding)
    assert read_text(path) == text
    assert [(prompt.text, where.removeprefix(f"{path}, ")) for prompt, where in load_prompts(path)] == [
        ('{"a": [1', "line 1"),
        ("  x = ", "line 2"),
        ("Be kind, prompt, and brief", "line 5"),
    ]
    assert load_keep(path) == ['{"a": [1\n  x = ', "Be kind, prompt, and brief"]


@pytest.mark.parametrize("load", [load_task, load_prompts, load_keep])
def test_nothing_to_load(tmp_path, load):
    with pytest.raises(InputError, match="is empty"):
        load(write(tmp_path / "a.txt", " \n\n"))
    with pytest.raises(InputError, match="no rows"):
        load([])


def test_lists_of_prompts_and_of_text_to_keep():
    assert [prompt.text for prompt, _ in load_prompts(["a ", {"prompt": "b"}])] == ["a ", "b"]
    passage, field, row = load_keep(["Some text.", {"text": "More."}, {"prompt": "a", "answer": "b"}])
    assert (passage, field) == ("Some text.", "More.")
    assert row_to_record(row) == {"prompt": "a", "answer": "b", "group": "all", "split": "train"}


def test_import_loads_nothing_heavy():
    code = "import sys, rasteer.tasks; print(*{'torch', 'pandas', 'pyarrow', 'openpyxl'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""
