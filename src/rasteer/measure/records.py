"""Measurements as results keep them: plain dicts, as in the JSON. No torch."""

# Before Python 3.12, pydantic reads only this TypedDict.
from typing_extensions import TypedDict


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
    """The counts are of prompts, with near-copies counted once."""

    basis: str
    rows: int
    errors: int
    fixed: int
    broken: int
    p_value: float
    candidates: int
