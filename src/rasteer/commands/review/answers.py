"""The folder of `review MODEL LOG`: the answers so far, the task file made from them, and the replies."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from rasteer.commands.shared.labels import ANSWERS, LABELS, REPLIES, label_of
from rasteer.commands.shared.output_file import json_lines
from rasteer.errors import InputError, log
from rasteer.storage import JsonObject, write_text
from rasteer.storage.files import append_line, unused_path
from rasteer.tasks import Message, Prompt, read_text

FORMAT = 1
# The `strategy` of a row from --failures, which nobody was asked about.
GIVEN = "given"
_OPENING = '{"format": '


@dataclass(frozen=True)
class Answer:
    """`right` is None for a skip. A `cut` reply had not ended. `strategy` is how it was chosen.

    `row` is a given row as its task file had it, with any alternatives, distractors, group and split.
    """

    prompt: Prompt
    where: str
    reply: Message
    right: bool | None
    correction: Message | None = None
    cut: bool = False
    strategy: str = GIVEN
    by: str = ""
    row: JsonObject | None = None

    @property
    def is_test(self) -> bool:
        return bool(self.row and self.row.get("split") == "test")

    @property
    def label(self) -> JsonObject | None:
        """Its row in labels.jsonl."""
        return self.row or label_of(self.prompt, self.right_reply)

    @property
    def right_reply(self) -> Message | None:
        """As a row's answer, a reply that was cut would teach the model to stop short."""
        return self.reply if self.right and not self.cut else self.correction


class AnswerFile:
    """Each change is on disk, in files that only their owner can read, before it returns."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.answers = folder, list[Answer]()
        if (folder / ANSWERS).exists():
            self.answers = _read(folder / ANSWERS)
        elif taken := [name for name in (LABELS, REPLIES) if (folder / name).exists()]:
            raise InputError(
                f"{folder / taken[0]} is not from a review, so it is never replaced. Choose another folder."
            )
        self._written = {_labels(self.answers), _labels(self.answers[:-1])}
        self._write_answers()
        self._saved_replies = (
            set(read_text(folder / REPLIES).split("\n")) if (folder / REPLIES).exists() else set()
        )

    def add(self, answer: Answer) -> None:
        append_line(self.folder / ANSWERS, _line(answer))
        self.answers = [*self.answers, answer]
        self.write_labels()

    def undo(self) -> Answer | None:
        """Take back the answer to the last question. "Wrong" and then its correction are one answer."""
        last = next((answer for answer in reversed(self.answers) if answer.strategy != GIVEN), None)
        if last is None:
            return None
        self.answers = [one for one in self.answers if one.strategy == GIVEN or one.prompt != last.prompt]
        self._write_answers()
        self.write_labels()
        return last

    def write_labels(self) -> None:
        file, labels = self.folder / LABELS, _labels(self.answers)
        if file.exists() and file.read_bytes() not in self._written:
            aside = file.rename(unused_path(self.folder, "edited-labels", ".jsonl"))
            log.warning(
                "%s was edited, so it is kept as %s. Pass that as --failures to use its rows.", file, aside
            )
        write_text(file, labels.decode())
        self._written = {labels}

    def save_replies(self, records: list[JsonObject]) -> None:
        lines = [line for line in map(json.dumps, records) if line not in self._saved_replies]
        if lines:
            append_line(self.folder / REPLIES, "\n".join(lines))
            self._saved_replies.update(lines)

    def _write_answers(self) -> None:
        write_text(self.folder / ANSWERS, "".join(_line(answer) + "\n" for answer in self.answers))


def latest(answers: list[Answer]) -> list[Answer]:
    """One for each prompt. A later answer overrules an earlier one."""
    return list({answer.prompt.loose_key: answer for answer in answers}.values())


def _labels(answers: list[Answer]) -> bytes:
    labels = filter(None, (answer.label for answer in latest(answers)))
    return json_lines(labels).encode(errors="backslashreplace")


def _line(answer: Answer) -> str:
    return json.dumps({"format": FORMAT, **asdict(answer)})


def _read(file: Path) -> list[Answer]:
    lines, answers, schema = read_text(file).split("\n"), [], TypeAdapter(Answer)
    for number, line in enumerate(lines, 1):
        try:
            fields = json.loads(line)
            answers.append(schema.validate_python(fields))
        except ValueError as error:
            # A run that was killed while it wrote leaves half a line, with no line break after it.
            is_half = isinstance(error, json.JSONDecodeError) and _OPENING.startswith(line[: len(_OPENING)])
            if line.strip() and not (is_half and number == len(lines)):
                raise InputError(f"{file}, line {number}, is not an answer that rasteer wrote.") from error
            continue
        if fields.get("format") != FORMAT:
            raise InputError(
                f"{file} has format {fields.get('format')!r}. If a later rasteer wrote it, upgrade."
            )
    return answers
