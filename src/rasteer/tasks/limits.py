"""Limits on input, well above real use, so that a wrong file is refused before it fills memory."""

from rasteer.errors import InputError

MAX_FILE_BYTES = 1_000_000_000
MAX_ROW_CHARACTERS = 2_000_000
# One line of a trace exporter holds a whole batch of rows.
MAX_BUNDLE_CHARACTERS = 100_000_000
# Decoded, each value takes up to 100 bytes, however short its text.
MAX_BUNDLE_VALUES = 5_000_000
# A small gzip file can hold a billion blank lines.
MAX_PACKED_LINES = 10_000_000
MAX_NESTING = 64
# Each distractor is encoded and scored in every pass over the rows.
MAX_DISTRACTORS = 1_000
MAX_ANSWERS = 1_000
# Each reply to learn repeats the turns before it, so the work on one chat grows with the square of this.
MAX_REPLIES = 200

TOO_LONG = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters."
TOO_DEEP = f"the row is nested deeper than the limit of {MAX_NESTING} levels."


def check_file_size(name: object, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{name} holds {size / 1e6:,.0f} MB, over the limit of {MAX_FILE_BYTES / 1e6:,.0f} MB. "
            "Use a sample of it."
        )


def is_too_large(json_text: str) -> bool:
    """Whether text is too much to decode at once."""
    return len(json_text) > MAX_BUNDLE_CHARACTERS or sum(map(json_text.count, ",[{")) > MAX_BUNDLE_VALUES


def check_row_size(record: object) -> None:
    """Walk the row a level at a time, so that one which contains itself is refused too."""
    size, level = 0, [record]
    for _ in range(MAX_NESTING + 1):
        size += len(level) + sum([len(value) for value in level if isinstance(value, str)])
        if size > MAX_ROW_CHARACTERS:
            raise InputError(TOO_LONG)
        holders = [value for value in level if isinstance(value, (dict, list, tuple))]
        level = [item for value in holders for item in (value.values() if isinstance(value, dict) else value)]
        if not level:
            return
    raise InputError(TOO_DEEP)
