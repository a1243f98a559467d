"""Which of a record's replies are to be learnt, by its ratings and weights and by how its chat ends."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from rasteer.errors import InputError
from rasteer.tasks.fields import ANSWER_FIELDS, Fields, Keys, has, without
from rasteer.tasks.limits import MAX_REPLIES
from rasteer.tasks.notes import THUMBS_DOWN, IgnoredRowError, Notes, SkippedRowError
from rasteer.tasks.replies import read_response
from rasteer.tasks.turns import STOP_REASONS, UNFINISHED, Turn, is_bad_ending
from rasteer.tasks.values import as_flag, as_thumb, brief, decoded, is_blank

_NO_REPLY = "with no answer and no logged reply"
_RATING_NAME = re.compile(
    r"(user|human|is)?[ _-]?(thumbs?[ _-]?(up)?|liked?|vote|feedback|rating)([ _-]score)?"
)
_SCORE_NAMES = ("score", "scores", "reward", "correct", "is_correct", "success")


@dataclass
class Targets:
    """Holds what earlier rows showed about the column `label`, which may be a rating or a class."""

    notes: Notes
    answer_is_logged: bool
    _label_rates: bool | None = None
    _numbered: dict[bool | None, tuple[str, set[str], int]] = field(default_factory=dict)

    def of(self, fields: Fields) -> list[Fields]:
        """A copy of `fields` for each reply to learn, with that reply taken out of `messages`."""
        fields = self._rated_up(fields)
        turns: list[Turn] = fields["messages"]
        is_corrected = (
            has(fields, "answer", "label", "target", "chosen", "validate") and not self.answer_is_logged
        )
        if not is_corrected and is_bad_ending(Keys(fields).get(*STOP_REASONS)):
            raise SkippedRowError(UNFINISHED)
        if has(fields, *ANSWER_FIELDS):
            return [fields]
        # In a table of failures, bare text under `response` is as likely the wrong reply as the right one.
        if fields.get("is_request") and not has(fields, "validate"):
            if not has(fields, "response"):
                raise SkippedRowError(_NO_REPLY)
            return [fields | {"completion": read_response(fields["response"])}]
        # A blank answer after a user's turn is an omission, not a wish to learn an earlier reply.
        is_judged = any(name in fields for name in ANSWER_FIELDS) or has(fields, "response", "validate")
        if is_judged and not (turns and turns[-1].is_reply):
            return [fields]
        # A failed call must not teach the reply before it.
        if "response" in fields and not (turns and turns[-1].is_reply):
            raise SkippedRowError(_NO_REPLY)
        places = self._replies_to_learn(turns)
        if not places and fields.get("is_log"):
            raise SkippedRowError(_NO_REPLY)
        return [fields | {"messages": turns[:at], "completion": turns[at]} for at in places] or [fields]

    def _replies_to_learn(self, turns: list[Turn]) -> list[int]:
        replies = [at for at, turn in enumerate(turns) if turn.is_reply]
        if any(turns[at].mark is not None and turns[at].rating is None for at in replies):
            self.notes.add("a reply has a rating that is no thumbs up or down, and is ignored.")
        if any(not is_blank(turn.weight) for turn in turns):
            return _weighted(turns, replies)
        # An assistant's greeting answers nothing.
        if not replies or (replies[-1] < len(turns) - 1 and not _follows_user(turns, replies[-1])):
            return []
        if replies[-1] < len(turns) - 1:
            self.notes.add(
                "the chat goes on after its last reply. That reply is learnt, and the rest is dropped."
            )
        return _within_limit([at for at in replies if turns[at].rating or at == replies[-1]])

    def _rated_up(self, fields: Fields) -> Fields:
        """The row without its ratings. A thumbs down skips it, unless an answer corrects the rated reply."""
        turns: list[Turn] = fields["messages"]
        ends_with_reply = bool(turns) and turns[-1].is_reply
        if (rating := self._label_rating(fields, ends_with_reply)) is False:
            raise IgnoredRowError(THUMBS_DOWN)
        if rating and not has(fields, "kto_tag"):
            fields = without(fields, "label")
        rating = self._column_rating(fields) if rating is None else rating
        if rating is None and ends_with_reply and _given_answers(fields):
            rating = turns[-1].rating
        if rating is None:
            return fields
        if not rating and _given_answers(fields) and ends_with_reply:
            return fields | {"messages": turns[:-1]}
        if not rating and not (_given_answers(fields) and has(fields, "response")):
            raise IgnoredRowError(THUMBS_DOWN)
        if ends_with_reply:
            return fields | {"messages": [*turns[:-1], replace(turns[-1], mark=None)]}
        return fields | {"is_request": True} if has(fields, "response") else fields

    def _label_rating(self, fields: Fields, ends_with_reply: bool) -> bool | None:
        if has(fields, "kto_tag"):
            if (tag := as_thumb(fields["kto_tag"])) is None:
                raise InputError(f"kto_tag must be true or false, not {brief(fields['kto_tag'])}.")
            return tag
        if not has(fields, "label"):
            return None
        label, names = fields["label"], _given_answers(fields)
        if not names and not ends_with_reply and not has(fields, "response"):
            if "thumb" in str(label).lower() and as_thumb(label) is not None:
                raise InputError("label is a rating, but of no reply. Pass --column completion=NAME for it.")
            return None
        # Beside `answer`, a 0 or 1 is more likely the number of a class.
        is_beside_answer = "answer" in names or "target" in names
        rating = as_thumb(label, digits=not is_beside_answer)
        repeats = any(str(fields[name]).lower() == str(label).lower() for name in names)
        if repeats and not self._label_rates and (is_beside_answer or as_flag(label, digits=False) is None):
            # The label may be a copy of the answer. For a thumbs up, the two readings come to the same.
            if rating:
                return rating
            rating = None
        if self._label_rates not in (None, rating is not None):
            raise InputError(
                f"label is {brief(label)}, so it is a thumbs up or down in some rows only. "
                "Pass --column kto_tag=label if it is a rating, or --column answer=label if it is the answer."
            )
        self._label_rates = rating is not None
        return rating

    def _column_rating(self, fields: Fields) -> bool | None:
        ratings = []
        for name, value in fields.items():
            is_rating = _RATING_NAME.fullmatch(name)
            if is_blank(value) or not (is_rating or name in _SCORE_NAMES):
                continue
            if isinstance(value := decoded(value), Mapping):
                value = Keys(value).get("rating", "score", "value", "type", "thumbs")
            # A rating of 1 may be one star of five.
            digits = "rating" not in name or str(value).startswith("-")
            rating = as_thumb(value, digits) if is_rating else None
            if rating is not None:
                ratings.append(rating)
            elif not (isinstance(value, str) and " " in value.strip()):
                self.notes.add(
                    f"{brief(name)} may rate the reply, but is ignored. "
                    f"If it is 1 for a good reply and 0 for a bad one, pass --column kto_tag={name}."
                )
        return all(ratings) if ratings else None

    def watch_label(self, label: object, answer: object) -> None:
        """Remember a `label` that `--column answer=NAME` set aside, for `check_labels`."""
        where, answers, count = self._numbered.get(as_thumb(label), (self.notes.where, set(), 0))
        answers = answers if len(answers) > 1 else {*answers, str(answer)}
        self._numbered[as_thumb(label)] = where, answers, count + 1

    def check_labels(self) -> None:
        """Labels of 0 and 1 are class numbers only if each keeps coming with the same answer."""
        if set(self._numbered) != {False, True}:
            return
        tallies = self._numbered.values()
        if any(len(answers) > 1 for _, answers, _ in tallies) or all(count == 1 for _, _, count in tallies):
            raise InputError(
                f"{self._numbered[False][0]}: label may be a thumbs down, or the number of a class. To learn "
                "only the rows rated 1, pass --column kto_tag=label. To learn all, pass --column group=label."
            )


def _given_answers(fields: Fields) -> list[str]:
    return [name for name in ANSWER_FIELDS if name != "label" and has(fields, name)]


def _follows_user(turns: list[Turn], place: int) -> bool:
    return any(turn.message["role"] == "user" for turn in turns[:place])


def _weighted(turns: list[Turn], replies: list[int]) -> list[int]:
    """Once a conversation gives any weight, each reply is a target unless its weight is 0, as at OpenAI."""
    wanted = {at: is_blank(turns[at].weight) or as_flag(turns[at].weight) for at in replies}
    for at, is_wanted in wanted.items():
        if is_wanted is None:
            raise InputError(f"the weight of turn {at + 1} must be 0 or 1, not {brief(turns[at].weight)}.")
    if not any(wanted.values()):
        raise IgnoredRowError("with a weight of 0 on every reply")
    return _within_limit([at for at in replies if wanted[at]])


def _within_limit(places: list[int]) -> list[int]:
    if len(places) > MAX_REPLIES:
        raise InputError(
            f"the chat has {len(places):,} replies to learn, over the limit of {MAX_REPLIES}. Each is a row "
            'that repeats all the turns before it. Split the chat, or give some replies "weight": 0.'
        )
    return places
