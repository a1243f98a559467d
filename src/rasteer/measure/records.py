"""Measurements as results keep them: plain dicts, as in the JSON. No torch."""

from typing import Literal, NotRequired

# Before Python 3.12, pydantic reads only this TypedDict.
from typing_extensions import TypedDict

Ship = Literal["yes", "review", "no"]
Harm = Literal["unknown", "marked", "severe"]


class OverProduction(TypedDict):
    before: float
    after: float
    places: int


class TextFigures(TypedDict):
    repetition: float
    stopped: float


class FreeGeneration(TypedDict):
    prompts: int
    tokens: int
    before: TextFigures
    after: TextFigures
    degraded: bool


class Exchange(TypedDict):
    """`kl` is on the base model's reply. `problem` says how the patched one is plainly worse, if it is."""

    question: str
    before: str
    after: str
    kl: float
    problem: str | None


class Evidence(TypedDict):
    """The counts are of prompts, with near-copies counted once.

    `basis` is "dev", "cross-validation" or "test", or else "train", which proves nothing about new rows.
    """

    basis: str
    rows: int
    errors: int
    fixed: int
    broken: int
    p_value: float
    candidates: int


class Kept(TypedDict):
    kl: float
    held_out: bool
    rows: int
    before: NotRequired[float]
    after: NotRequired[float]
    broken: NotRequired[int]


class SuiteScore(TypedDict):
    """The shares of an earlier task's rows that are right, and where the first that now fail are.

    `lost` counts the failures among all `promised` rows of the suite, also where `rows` are its test rows.
    """

    task: str
    rows: int
    before: float
    after: float
    failing: list[str]
    promised: NotRequired[int]
    lost: NotRequired[int]


class LostFact(TypedDict):
    """`before` and `after` are the answer's lead over any other token, in logits."""

    question: str
    answer: str
    before: float
    after: float


class Facts(TypedDict):
    """The model was sure of `known` of those `asked`. `close_calls` flipped, but were near a tie."""

    asked: int
    known: int
    close_calls: int
    lost: list[LostFact]


class Coverage(TypedDict):
    """What a task's rows can show. Of a `new_task`, the user has said that the model does not do it yet."""

    one_answer: bool
    new_task: bool
    # The start of a common wrong chat reply that is no right row's answer. It may be right elsewhere.
    untried: NotRequired[str]
    # The fewest held-out prompts that the log has of a failing row's job, if it is a minor one.
    minor_job_rows: NotRequired[int]


class Reason(TypedDict):
    """Why `ship` is not "yes": what to look at, and what would mend it. Only a side effect has a `harm`."""

    kind: str
    ship: Ship
    finding: str
    remedy: str
    harm: Harm | None


class Rewording(TypedDict):
    prompt: str
    before: str
    after: str
    kept: float


class Content(TypedDict):
    """Of `rows` that a rule judges. `kept` is the mean share of a new reply's words that the old one had.

    Of the replies that `passed` before, `same` are unchanged. Variety is the share of distinct replies.
    """

    rows: int
    kept: float
    # The mean share of an old reply's words that the new one lacks. Release 0.3.0 did not store it.
    lost: NotRequired[float]
    passed: int
    same: int
    variety_before: float
    variety_after: float
    examples: list[Rewording]


class FollowUps(TypedDict):
    """Turns in which a user gives the value that the patched model asked for.

    Without the patch, the model makes the call in `rows` of them. With it, `broken` of those no longer do.
    """

    rows: int
    broken: int
