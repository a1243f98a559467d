"""The objects inside results. They are plain dicts, as in the JSON; docs/formats.md describes each field."""

from typing import NotRequired

from pydantic import ConfigDict, with_config

# Before Python 3.12, pydantic reads only this TypedDict.
from typing_extensions import TypedDict


@with_config(ConfigDict(extra="allow"))
class RunOptions(TypedDict, total=False):
    """A run's options, by their keywords. Only those that a report or a patch reads are listed."""

    method: str
    components: str | None
    match: str
    seed: int
    max_kl: float
    max_changed: float
    alpha: float
    traffic: str | list[str] | None


class TextSize(TypedDict):
    source: str
    passages: int
    tokens: int


class ModelRecord(TypedDict):
    name: str
    shape: dict[str, int | list[int]]
    skipped: list[str]


class TaskRecord(TypedDict):
    name: str
    hash: str
    rows: dict[str, int]
    groups: list[str]
    warnings: list[str]


class CandidateRecord(TypedDict):
    label: str
    size: int
    kl: float | None
    kl_measured: bool
    accuracy: float | None
    rows: int
    chosen: bool


class PatchSize(TypedDict):
    """Results from before there were low-rank updates lack the last three."""

    heads: int
    neurons: int
    bytes: int
    projections: NotRequired[int]
    rank: NotRequired[int]
    numbers: NotRequired[int]


class SampleRow(TypedDict):
    prompt: str
    answer: str
    group: str
    before: str
    after: str
    respelled: NotRequired[bool]


class ChangedPassage(TypedDict):
    opening: str
    tokens: list[str]
    token_kl: list[float]
    kl: float


class LeadingGain(TypedDict):
    name: str
    gain: float
    effect: float
    promotes: list[str]


class Seconds(TypedDict):
    seconds: float
    cpu_seconds: float


class RowTime(Seconds):
    parts: dict[str, Seconds]
