"""`review MODEL LOG`: asking about a log's replies, to find the model's bugs and where each of them ends."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import takewhile

from rasteer.commands.review.answers import GIVEN, Answer, AnswerFile, latest
from rasteer.commands.review.log_index import LogEntry, LogIndex
from rasteer.commands.review.offers import offers_for
from rasteer.commands.review.options import REVIEW
from rasteer.commands.review.pool import Pool, Replied, Replier
from rasteer.commands.review.questions import REASONS, Asked, answers_of, choose, is_saturated
from rasteer.commands.review.result import Bug, BugExample, Review
from rasteer.commands.review.reviewer import Reviewer
from rasteer.errors import InputError, log
from rasteer.measure.traffic.prompts import request
from rasteer.storage import JsonObject
from rasteer.tasks import Message, Prompt, Row, row_to_record
from rasteer.tasks.calls import same_turn, shown_turn, turn_of
from rasteer.tasks.failures import describe_failure

_EXAMPLES, _SHOWN_CHARACTERS = 3, 300


@dataclass(frozen=True)
class Question:
    """A reply that is `cut` had not ended at the limit on tokens. `reason` says why it is asked about."""

    prompt: Prompt
    where: str
    reply: Message
    cut: bool
    strategy: str
    reason: str

    @property
    def id(self) -> str:
        return self.prompt.loose_key


class BugSearch:
    """It goes on from the answers that `file` holds. `by` names who answers now.

    `work_ahead`, `offers` and `finished` run the model, in one thread. Another may call the rest meanwhile.
    """

    def __init__(
        self, replier: Replier, index: LogIndex, file: AnswerFile, failures: Sequence[Row], by: str
    ) -> None:
        self._replier, self._index, self._file, self._by = replier, index, file, by
        self._sample, self._pool = index.sample(REVIEW.sampled_rows), Pool()
        self._tried, self._followed, self._near_failures = set[str](), set[str](), list[LogEntry]()
        # An encoder remembers its last prompt, so the thread that records answers needs its own.
        self._encoder = copy(replier.runner.encoder)
        self._waiting = [*self._sample[REVIEW.first_rows :]]
        self._waiting[REVIEW.first_rows : REVIEW.first_rows] = index.of_each_job()
        known = [LogEntry(answer.prompt, answer.where) for answer in file.answers]
        known += [LogEntry(row.prompt, row.where) for row in failures]
        self._answer([*self._sample[: REVIEW.first_rows], *known])
        if not self._pool.rows:
            raise InputError(
                "The log has no prompt to ask about, beside those that are held out to test a repair."
            )
        self._add_given(failures)
        self._follow_failures()
        self._answer(self._near_failures)
        self._near_failures = []
        file.write_labels()

    @property
    def answers(self) -> list[Answer]:
        return self._file.answers

    @property
    def answered(self) -> int:
        """How many prompts the model has answered."""
        return len(self._pool.rows)

    @property
    def is_saturated(self) -> bool:
        """Whether more answers would add little."""
        pool = self._pool
        return not self._waiting and is_saturated(pool.predictor, self._asked(pool))

    @property
    def uncorrected(self) -> Question | None:
        """The last question, if its reply was wrong and has no correction yet."""
        last = self.answers[-1] if self.answers else None
        if last is None or last.right is not False or last.correction or last.by != self._by:
            return None
        return _asked_again(last, "you were correcting it")

    def work_ahead(self, rows: int | None = None) -> bool:
        """Answer that many more prompts, starting with those like a failure. False if none was left.

        By default it answers all of those, and as many random ones again as so far.
        """
        self._follow_failures()
        near = self._near_failures[:rows]
        others = self._waiting[: rows - len(near) if rows else len(self._pool.rows)]
        self._answer([*near, *others])
        self._near_failures, self._waiting = self._near_failures[len(near) :], self._waiting[len(others) :]
        return bool(near or others)

    def next(self) -> Question | None:
        """None if every prompt that the model has answered so far has been asked about."""
        pool = self._pool
        if (choice := choose(pool.predictor, self._asked(pool))) is None:
            return None
        number, strategy = choice
        row = pool.rows[number]
        reason = "; ".join(row.signs) if row.signs and strategy in REVIEW.strategies else REASONS[strategy]
        return Question(row.prompt, row.entry.where, row.turn, row.cut, strategy, reason)

    def finished(self, question: Question) -> Question:
        """With the rest of a long reply."""
        row = self._replier.finished(self._pool.rows[self._pool.numbers[question.id]])
        return replace(question, reply=row.turn, cut=row.cut)

    def offers(self, question: Question) -> Iterator[Message]:
        """Other replies to pick from, likeliest first."""
        pool = self._pool
        number = pool.numbers[question.id]
        corrected = [
            answer for answer in self.answers if answer.correction and answer.prompt.loose_key in pool.numbers
        ]
        corrected.sort(
            key=lambda answer: -pool.predictor.kernel[number, pool.numbers[answer.prompt.loose_key]]
        )
        corrections = [answer.correction for answer in corrected if answer.correction]
        return offers_for(self._replier, pool, pool.rows[number], corrections)

    def record(self, question: Question, right: bool | None, correction: Message | None = None) -> None:
        """`right` is None to skip. It is saved at once. A correction must suit the chat template."""
        prompt, reply = question.prompt, question.reply
        if correction and same_turn(correction, reply, prompt.tools):
            right, correction = True, None
        if correction:
            self._check(prompt, correction, f"The correction for {question.where}")
        self._file.add(
            Answer(
                prompt, question.where, reply, right, correction, question.cut, question.strategy, self._by
            )
        )

    def undo(self) -> Question | None:
        """Take back the last answer, and return its question."""
        last = self._file.undo()
        return _asked_again(last, "you took back your answer") if last else None

    def result(self, model: str, log: str) -> Review:
        answers, bugs = latest(self.answers), self._bugs()
        asked = [answer for answer in answers if answer.strategy != GIVEN]
        return Review(
            model=model,
            log=log,
            prompts=self._index.total,
            answered=self.answered,
            given=len(answers) - len(asked),
            right=sum(answer.right is True for answer in asked),
            wrong=sum(answer.right is False for answer in asked),
            skipped=sum(answer.right is None for answer in asked),
            labels=sum(answer.label is not None for answer in answers),
            judges=list(dict.fromkeys(answer.by for answer in asked)),
            saturated=self.is_saturated,
            bugs=bugs,
            folder=self._file.folder,
        )

    def _check(self, prompt: Prompt, turn: Message, where: str) -> None:
        reply = self._encoder.reply(prompt, turn if turn.get("tool_calls") else turn["content"], where)
        self._encoder.split(prompt, [reply.text], where)

    def _answer(self, entries: Sequence[LogEntry]) -> None:
        distinct = {entry.prompt.loose_key: entry for entry in reversed(entries)}
        new = {key: entry for key, entry in reversed(distinct.items()) if key not in self._tried}
        rows = self._replier.answer(list(new.values()))
        self._file.save_replies(list(map(_record, rows)))
        self._tried.update(new)
        if rows:
            self._pool = Pool((*self._pool.rows, *rows))

    def _add_given(self, failures: Sequence[Row]) -> None:
        """A given row overrules an earlier answer that says something else, or nothing."""
        known = {answer.prompt.loose_key: answer.label for answer in self.answers}
        for key, row in {row.prompt.loose_key: row for row in failures}.items():
            prompt, record = row.prompt, row_to_record(row)
            begun = prompt.opening if prompt.messages else ""
            self._encoder.prompt_tokens(prompt, row.where)
            self._check(prompt, _as_turn(row.answer), row.where)
            if known.get(key) != record:
                reply = self._pool.rows[self._pool.numbers[key]].turn
                due = [_as_turn(answer, begun) for answer in (row.answer, *row.alternatives)]
                right = any(same_turn(reply, turn, prompt.tools) for turn in due)
                self._file.add(Answer(prompt, row.where, reply, right, None if right else due[0], row=record))

    def _follow_failures(self) -> None:
        """Search the whole log for prompts like each new failure."""
        new = [
            one.prompt
            for one in self.answers
            if one.right is False and not one.is_test and one.prompt.loose_key not in self._followed
        ]
        self._followed.update(prompt.loose_key for prompt in new)
        found = [entry for prompt in new for entry in self._index.nearest(prompt, REVIEW.nearest_rows)]
        found = [entry for entry in found if entry.prompt.loose_key not in self._tried]
        room = max(0, REVIEW.most_rows - len(self._waiting) - len(self._pool.rows))
        self._near_failures = [*found, *self._near_failures][:room]

    def _asked(self, pool: Pool) -> list[Asked]:
        """Under another patch than the one that was judged, a reply is right if it is the known right one."""
        asked = []
        for answer in latest(self.answers):
            if (number := pool.numbers.get(answer.prompt.loose_key)) is None:
                continue
            row, right, due = pool.rows[number], answer.right, answer.right_reply
            if not (row.cut or same_turn(row.turn, answer.reply, row.prompt.tools)):
                right = True if due and same_turn(row.turn, due, row.prompt.tools) else None
            if answer.is_test:  # It must not shape the patch, even by choosing the questions.
                right = None
            bug = describe_failure(row.prompt, answer.reply, answer.correction) if right is False else ""
            asked.append(Asked(number, None if right is None else not right, answer.strategy, bug))
        return asked

    def _bugs(self) -> list[Bug]:
        """Each reply of the random sample that is predicted wrong counts for its nearest failure's kind."""
        pool, answers = self._pool, {answer.prompt.loose_key: answer for answer in self.answers}
        asked = self._asked(pool)
        if not (failures := [one for one in asked if one.wrong]):
            return []
        sample = list(takewhile(lambda entry: entry.prompt.loose_key in self._tried, self._sample))
        scores, copies = pool.predictor.scores(answers_of(asked)), defaultdict[str, int](int)
        for entry in sample:
            if (number := pool.numbers.get(entry.prompt.loose_key)) is not None and scores[number] > 0:
                nearest = max(
                    failures, key=lambda one: (one.row == number, pool.predictor.kernel[number, one.row])
                )
                copies[nearest.bug] += entry.copies
        cases = defaultdict(list)
        for one in failures:
            cases[one.bug].append(answers[pool.rows[one.row].prompt.loose_key])
        total = max(1, sum(entry.copies for entry in sample))
        bugs = [
            Bug(
                name=name,
                cases=len(found),
                share=copies[name] / total,
                examples=list(map(_example, found[:_EXAMPLES])),
            )
            for name, found in cases.items()
        ]
        return sorted(bugs, key=lambda bug: (-bug["share"], -bug["cases"]))


def find_bugs(search: BugSearch, reviewer: Reviewer, questions: int | None) -> None:
    """Put that many questions to a reviewer function, or else as many as are worth asking."""
    for number in range(REVIEW.most_questions if questions is None else questions):
        if number and number % 2 == 0:
            search.work_ahead()
        while not (question := search.next()) and search.work_ahead():
            pass
        if question is None or (questions is None and search.is_saturated):
            return
        question = search.finished(question)
        right, correction = _answer_of(reviewer, search, question)
        try:
            search.record(question, right, correction)
        except InputError as error:
            log.warning("%s The reply is kept as wrong, with no correction.", error)
            search.record(question, False)


def _answer_of(
    reviewer: Reviewer, search: BugSearch, question: Question
) -> tuple[bool | None, Message | None]:
    answer = reviewer(question.prompt, question.reply)
    if isinstance(answer, dict):
        return False, answer
    for offer in search.offers(question) if answer is False else ():
        if picked := reviewer(question.prompt, offer):
            return False, offer if picked is True else picked
    return answer, None


def _as_turn(answer: str | Message, begun: str = "") -> Message:
    return turn_of(begun + answer) if isinstance(answer, str) else answer


def _asked_again(answer: Answer, reason: str) -> Question:
    return Question(answer.prompt, answer.where, answer.reply, answer.cut, answer.strategy, reason)


def _record(row: Replied) -> JsonObject:
    prompt = row_to_record(Row(row.prompt, "", group="", split=""))
    return prompt | {"where": row.entry.where, "model_reply": row.turn, "ended": not row.cut}


def _example(answer: Answer) -> BugExample:
    return {
        "prompt": request(answer.prompt)[-_SHOWN_CHARACTERS:],
        "where": answer.where,
        "reply": shown_turn(answer.reply)[:_SHOWN_CHARACTERS],
        "correction": shown_turn(answer.correction)[:_SHOWN_CHARACTERS] if answer.correction else None,
    }
