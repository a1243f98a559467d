"""The parts of a server's responses that are read."""

import json
from dataclasses import dataclass, replace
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
    fingerprint: str | None = None


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None

    def pair(self) -> tuple[str, str]:
        arguments = self.arguments or {}
        return self.name, arguments if isinstance(arguments, str) else json.dumps(arguments)


class _Call(BaseModel):
    function: _Function


class Message(BaseModel):
    content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    finish_reason: str | None = None
    message: Message = Message()
    text: str | None = None


class _Usage(BaseModel):
    completion_tokens: int | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None
    system_fingerprint: str | None = None


class _Model(BaseModel):
    id: str


class _Models(BaseModel):
    data: list[_Model] | None = None


def parse_reply(content: bytes) -> Reply:
    completion = _Completion.model_validate_json(content)
    choice, usage = completion.choices[0], completion.usage or _Usage()
    if not {"message", "text"} & choice.model_fields_set:
        raise RequestError("the reply has no message", is_transient=True)
    reply = reply_of(choice.text, choice.message, choice.finish_reason, usage.completion_tokens)
    return replace(reply, fingerprint=completion.system_fingerprint)


def reply_of(text: str | None, message: Message, finish_reason: str | None, tokens: int | None) -> Reply:
    ended = finish_reason in _ENDED
    if not ended and finish_reason != "length":
        cause = f"the reply broke off, with the finish_reason {finish_reason!r}"
        raise RequestError(cause, is_transient=True)
    # A model that ends its turn at once, or only thinks, has answered with nothing. vLLM gives null for that.
    calls = [call.function.pair() for call in message.tool_calls or ()]
    return Reply(text or message.content or "", calls, ended, tokens)


def parse_models(content: bytes) -> list[str]:
    return [model.id for model in _Models.model_validate_json(content).data or ()]
