"""The parts of a server's responses that are read."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field

from rasteer.serving.client import RequestError

# The last two are what some servers call "stop".
_ENDED = ("stop", "tool_calls", "eos", "eos_token")


@dataclass(frozen=True)
class Reply:
    """`calls` holds each tool call's name, and its arguments as JSON. Unless it `ended`, it hit a limit."""

    text: str
    calls: list[tuple[str, str]]
    ended: bool
    tokens: int | None


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None

    def pair(self) -> tuple[str, str]:
        arguments = self.arguments or {}
        return self.name, arguments if isinstance(arguments, str) else json.dumps(arguments)


class _Call(BaseModel):
    function: _Function


class _Message(BaseModel):
    content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    finish_reason: str | None = None
    message: _Message = _Message()
    text: str | None = None


class _Usage(BaseModel):
    completion_tokens: int | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


class _Model(BaseModel):
    id: str


class _Models(BaseModel):
    data: list[_Model] | None = None


def parse_reply(content: bytes) -> Reply:
    completion = _Completion.model_validate_json(content)
    choice = completion.choices[0]
    text = choice.message.content if choice.text is None else choice.text
    calls = [call.function.pair() for call in choice.message.tool_calls or ()]
    ended = choice.finish_reason in _ENDED
    if not ended and choice.finish_reason != "length":
        raise RequestError(
            f"the reply broke off, with the finish_reason {choice.finish_reason!r:.30}", is_transient=True
        )
    # A model that ends its turn at once gives "", which is an answer.
    if ended and text is None and not calls:
        raise RequestError("the reply has no content", is_transient=True)
    return Reply(text or "", calls, ended, completion.usage.completion_tokens if completion.usage else None)


def parse_models(content: bytes) -> list[str]:
    return [model.id for model in _Models.model_validate_json(content).data or ()]
