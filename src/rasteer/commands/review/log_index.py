"""A log of any size, in a temporary database that can be sampled and searched. No torch."""

import json
import sqlite3
from collections.abc import Iterable
from typing import NamedTuple

from rasteer.commands.review.options import REVIEW
from rasteer.measure.traffic.prompts import job_key, request
from rasteer.scoring.content import words_of
from rasteer.tasks import Message, Prompt
from rasteer.tasks.copies import is_held_out, near_copy_key, sample_rank

_SCHEMA = """
CREATE TABLE prompts (template TEXT UNIQUE, rank REAL, job TEXT, place TEXT, prompt TEXT, copies INT);
CREATE VIRTUAL TABLE requests USING fts5(words, content='');
"""
_COLUMNS = "prompt, place, copies"


class LogEntry(NamedTuple):
    """The log has `copies` near-copies of this prompt."""

    prompt: Prompt
    where: str
    copies: int = 1


class LogIndex:
    """It leaves out the prompts that `repair` holds out, since an answer to one would spoil its proof.

    `total` counts all the log's prompts.
    """

    def __init__(self, log: Iterable[tuple[Prompt, str]], seed: int) -> None:
        # An empty name makes a private file, which SQLite deletes.
        self._database, self.total = sqlite3.connect("", check_same_thread=False), 0
        self._database.executescript(_SCHEMA)
        for prompt, where in log:
            self.total += 1
            if not is_held_out(prompt, seed):
                self._add(prompt, where, seed)

    def close(self) -> None:
        self._database.close()

    def _add(self, prompt: Prompt, where: str, seed: int) -> None:
        template, execute = near_copy_key(prompt), self._database.execute
        if execute("UPDATE prompts SET copies = copies + 1 WHERE template = ?", [template]).rowcount:
            return
        row = (
            template,
            sample_rank(template, seed),
            job_key(prompt),
            json.dumps(where),
            json.dumps([prompt.text, prompt.messages, prompt.tools]),
        )
        number = execute("INSERT INTO prompts VALUES (?, ?, ?, ?, ?, 1)", row).lastrowid
        execute("INSERT INTO requests (rowid, words) VALUES (?, ?)", [number, " ".join(_words(prompt))])

    def sample(self, size: int) -> list[LogEntry]:
        """Random prompts. Any first few of them are a random sample too."""
        return self._select(f"SELECT {_COLUMNS} FROM prompts ORDER BY rank LIMIT ?", size)

    def of_each_job(self) -> list[LogEntry]:
        """A few prompts under each recurring system prompt, which a sample misses if it is rare."""
        query = f"""
            SELECT {_COLUMNS} FROM prompts JOIN (
                SELECT rowid AS id, row_number() OVER (PARTITION BY job ORDER BY rank) AS turn,
                    count(*) OVER (PARTITION BY job) AS size
                FROM prompts
            ) ON id = prompts.rowid WHERE turn <= ? AND size >= ? ORDER BY size DESC, job, turn LIMIT ?
        """
        rows = REVIEW.rows_of_a_job
        return self._select(query, rows, rows, rows * REVIEW.most_jobs)

    def nearest(self, prompt: Prompt, count: int) -> list[LogEntry]:
        """Those whose requests share most rare words with this one's, by BM25."""
        words = " OR ".join(f'"{word}"' for word in dict.fromkeys(_words(prompt)))
        query = f"""
            SELECT {_COLUMNS} FROM (SELECT rowid AS id, rank AS score FROM requests(?) ORDER BY rank LIMIT ?)
            JOIN prompts ON id = prompts.rowid ORDER BY score
        """
        return self._select(query, words, count) if words else []

    def _select(self, query: str, *values: object) -> list[LogEntry]:
        rows = self._database.execute(query, values)
        return [
            LogEntry(_prompt(*json.loads(prompt)), json.loads(where), copies)
            for prompt, where, copies in rows
        ]


def _prompt(text: str, messages: list[Message], tools: list[Message]) -> Prompt:
    return Prompt(text, tuple(messages), tuple(tools))


def _words(prompt: Prompt) -> list[str]:
    return words_of(request(prompt))[-REVIEW.searched_words :]
