"""What every result can do: turn into JSON and back, and show itself.

A result is a frozen dataclass of records, and its annotations are its schema: pydantic writes and
validates it by them, here and nowhere else. A `computed_field` is in the JSON, and an `Unlisted` one is not.
"""

import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from operator import getitem
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeVar

from pydantic import Field, GetPydanticSchema, TypeAdapter, ValidationError, model_serializer
from pydantic_core.core_schema import any_schema

from rasteer import report
from rasteer.errors import InputError
from rasteer.storage import JsonObject

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from rich.console import RenderableType

T = TypeVar("T")
Unlisted = Annotated[T, GetPydanticSchema(lambda *_: any_schema()), Field(exclude=True)]

_FIGURE_FORMATS = ("pdf", "svg", "png")
_schema: Callable[[type], TypeAdapter] = cache(TypeAdapter)


@dataclass(frozen=True, repr=False)
class Result:
    kind: ClassVar[str]

    @model_serializer(mode="wrap")
    def _with_kind(self, serialise: Any) -> JsonObject:
        return {"kind": self.kind} | serialise(self)

    def to_dict(self) -> JsonObject:
        """What `--json` prints. It is strict JSON: a number that is not finite becomes null."""
        # Pydantic's own JSON would replace the lone surrogates of a file's or a group's name.
        text = json.dumps(_schema(type(self)).dump_python(self, warnings=False), default=os.fspath)
        return json.loads(text, parse_constant=lambda _: None)

    @classmethod
    def from_dict(cls, fields: JsonObject) -> Self:
        """Fields that a later release added are ignored, and a number stored as null is NaN again."""
        try:
            return _schema(cls).validate_python(fields)
        except ValidationError as invalid:
            for error in invalid.errors():
                if error["type"] == "float_type" and error["input"] is None:
                    reduce(getitem, error["loc"][:-1], fields)[error["loc"][-1]] = math.nan  # type: ignore
        return _schema(cls).validate_python(fields)

    def figures(self) -> "dict[str, Figure]":
        """This result's matplotlib figures, by name."""
        return {name: chart.figure for name, chart in report.charts(self).items()}

    def save_figures(self, folder: str | os.PathLike, format: str = "pdf") -> list[Path]:
        """Write each figure, with its data beside it as CSV."""
        if format not in _FIGURE_FORMATS:
            raise InputError(f"format must be one of {', '.join(_FIGURE_FORMATS)}, not {format!r}.")
        charts = report.charts(self).items()
        return [path for name, chart in charts for path in chart.save(Path(folder), name, format)]

    def __rich__(self) -> "RenderableType":
        return report.terminal(self)

    def __repr__(self) -> str:
        return report.text(self)

    def _repr_html_(self) -> str:
        return report.notebook(self)
