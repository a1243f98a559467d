"""The one path from text and messages to tokens, for fitting, scoring and generating alike."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jinja2

from rasteer.errors import InputError, log
from rasteer.tasks import Message, Prompt

Tokens = tuple[int, ...]
_ANCHOR_TOKENS = 6


def shared_length(*sequences: Sequence[int | str]) -> int:
    """The length of the longest common prefix."""
    first, last = min(sequences), max(sequences)  # type: ignore[type-var]
    return next((at for at, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))


class Reply(NamedTuple):
    """What the model must write: `text`, and then the token `end` that closes its turn, if one is due."""

    text: str
    end: int | None


class Encoder:
    """`limit` is the model's context in tokens; `size` counts real tokens, without padding rows."""

    def __init__(self, tokenizer: Any, model: Any, bos: bool) -> None:
        self.tokenizer = tokenizer
        config = model.config.get_text_config()
        limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        self.limit: int = next((limit for limit in limits if limit and limit > 0), 10**9)
        self._rows = model.get_input_embeddings().weight.shape[0]
        self.size = min(len(tokenizer), self._rows, getattr(config, "vocab_size", self._rows))
        ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        self.ends = frozenset(token for token in ends if token is not None and token < self._rows)
        self.bos = bos
        self._bos_token = self._find_bos(bos)
        # What the tokenizer puts in front. What it appends would end the text before the answer.
        whole, bare = tokenizer.encode("a"), self._plain("a")
        self._opening = tuple(whole[: whole.index(bare[0])]) if bare and bare[0] in whole else ()

    def _find_bos(self, forced: bool) -> int | None:
        if not forced or self.tokenizer.bos_token_id is not None:
            return self.tokenizer.bos_token_id
        if self.tokenizer.eos_token_id is None:
            raise InputError("--bos was given, but this tokenizer has no BOS or end-of-text token.")
        log.warning("This tokenizer has no BOS token, so --bos uses its end-of-text token.")
        return self.tokenizer.eos_token_id

    def _plain(self, text: str) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    @property
    def is_chat(self) -> bool:
        return bool(getattr(self.tokenizer, "chat_template", None))

    def encode(self, text: str, templated: bool = False, where: str = "The text") -> Tokens:
        """A chat template writes its own special tokens, so `templated` text gets none added."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{where} is not valid Unicode: it holds half of a surrogate pair.") from error
        tokens = self._plain(text) if templated else self._opening + self._plain(text)
        if self.bos and self._bos_token is not None:
            tokens = (self._bos_token, *tokens)
        while tokens[:2] == (self._bos_token, self._bos_token):
            tokens = tokens[1:]
        if tokens and max(tokens) >= self._rows:
            raise InputError(f"{where} has a token that the model lacks. Is this the model's own tokenizer?")
        return tokens

    def render(self, prompt: Prompt, where: str = "The prompt") -> str:
        """The text that the model continues."""
        if not prompt.messages:
            return prompt.text
        *earlier, last = prompt.messages
        if last["role"] == "assistant":
            # Templates trim a turn's whitespace, which is data here.
            return self._template(earlier, prompt, True, where) + (last.get("content") or "")
        return self._template(list(prompt.messages), prompt, True, where)

    def _template(self, messages: list[Message], prompt: Prompt, opening: bool, where: str) -> str:
        if not self.is_chat:
            raise InputError(
                f"{where}: chat messages need a chat template, and this model has none. "
                "Use an instruction-tuned model, or raw text as `prompt`."
            )
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=list(prompt.tools) or None,
                tokenize=False,
                add_generation_prompt=opening,
                enable_thinking=False,
                thinking=False,
            )
        except (jinja2.TemplateError, TypeError, ValueError, IndexError) as error:
            raise InputError(f"{where}: the model's chat template refuses these messages: {error}") from error

    def reply(self, prompt: Prompt, answer: str | Message, where: str) -> Reply:
        """No end is due after raw text, or in a turn that the prompt has begun, unless the answer has one."""
        text = self._answer_text(prompt, answer, where)
        for end in sorted(self.ends):
            if prompt.messages and text.endswith(marker := self.decode([end])):
                return Reply(text.removesuffix(marker), end)
        is_whole = bool(prompt.messages) and prompt.messages[-1]["role"] != "assistant"
        return Reply(text, self.tokenizer.eos_token_id if is_whole else None)

    def _answer_text(self, prompt: Prompt, answer: str | Message, where: str) -> str:
        """An answer as text. Only the chat template knows how a tool call is written."""
        if isinstance(answer, str):
            return answer
        before = self.render(prompt, where)
        whole = self._template([*prompt.messages, answer], prompt, False, where)
        text = whole[shared_length(before, whole) :]
        for end in self.ends:
            text = text.partition(self.decode([end]))[0]
        names = [call.get("function", call).get("name", "") for call in answer.get("tool_calls", [])]
        if not text.strip() or not all(name in text for name in names):
            raise InputError(f"{where}: the answer is a tool call, which this chat template does not write.")
        return text

    def prompt_tokens(self, prompt: Prompt, where: str = "The prompt", room: int = 1) -> Tokens:
        """Refuses a prompt that leaves no `room` for that many more tokens."""
        tokens = self.encode(self.render(prompt, where), bool(prompt.messages), where)
        if not tokens:
            raise InputError(f"{where} is empty, so the model has nothing to continue. Add text, or --bos.")
        self.check_length(len(tokens) + room, where)
        return tokens

    def check_length(self, tokens: int, where: str) -> None:
        if tokens > self.limit:
            raise InputError(
                f"{where} needs {tokens:,} tokens, past the model's context of {self.limit:,}. Shorten it."
            )

    def split(self, prompt: Prompt, answers: Sequence[str], where: str) -> tuple[Tokens, list[Tokens]]:
        """A context, and each answer's tokens after it.

        Prompt and answer are encoded jointly. Where one token spans the border, the context ends
        before that token, for all the answers alike.
        """
        text, templated = self.render(prompt, where), bool(prompt.messages)
        alone = self.prompt_tokens(prompt, where)
        joint = [self.encode(text + answer, templated, where) for answer in answers]
        shared = shared_length(alone, *joint)
        if shared == 0:
            # The spanning token is the very first, and nothing could predict it.
            joint, shared = [alone + self.after_break(answer) for answer in answers], len(alone)
        if any(len(tokens) == shared for tokens in joint):
            raise InputError(f"{where}: the tokenizer drops this answer entirely, so it cannot be scored.")
        self.check_length(max(map(len, joint)), where)
        return alone[:shared], [tokens[shared:] for tokens in joint]

    def after_break(self, text: str) -> Tokens:
        """Tokens for `text` without the leading space that SentencePiece invents."""
        anchor, tokens = self._plain("\n"), self._plain("\n" + text)
        return tokens[len(anchor) :] if tokens[: len(anchor)] == anchor else self._plain(text)

    def decode(self, tokens: Sequence[int]) -> str:
        real = (
            [token for token in tokens if token < len(self.tokenizer)]
            if max(tokens, default=0) >= self.size
            else tokens
        )
        return self.tokenizer.decode(list(real), clean_up_tokenization_spaces=False)

    def continuation(self, context: Sequence[int], tokens: Sequence[int]) -> str:
        """The text that `tokens` add to `context`. Decoded alone, they could lose a leading space."""
        start = max(0, len(context) - _ANCHOR_TOKENS)
        # An anchor that starts inside a character can spoil the whole run of byte tokens after it.
        while (
            start > max(0, len(context) - 2 * _ANCHOR_TOKENS) and self.decode(context[start:])[:1] == "\ufffd"
        ):
            start -= 1
        anchor = list(context[start:])
        whole = self.decode([*anchor, *tokens])
        return whole[shared_length(self.decode(anchor), whole) :]

    @cached_property
    def pieces(self) -> list[str]:
        """Each real token's text in the middle of a line."""
        anchor = self._plain("a")[-1]
        pairs = [[anchor, token] for token in range(self.size)]
        texts = self.tokenizer.batch_decode(pairs, clean_up_tokenization_spaces=False)
        skip = len(self.decode([anchor]))
        return [text[skip:] for text in texts]
