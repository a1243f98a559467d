"""The one path from text and messages to tokens, for fitting, scoring and generating alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from rasteer.errors import InputError, log
from rasteer.model.chat.parsing import ReplyParser
from rasteer.model.chat.replies import AssistantTurn
from rasteer.model.chat.template import QUESTION, ChatTemplate
from rasteer.model.chat.turn_ends import EndFinder, TurnEnds
from rasteer.tasks import Message, Prompt
from rasteer.tasks.calls import Tools, calls_of, turn_of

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


@dataclass(frozen=True)
class ModelSpec:
    """All that encoding needs of a model: its configs, and the `rows` of its embedding."""

    config: Any
    generation_config: Any
    rows: int

    @classmethod
    def of(cls, model: Any) -> "ModelSpec":
        rows = model.get_input_embeddings().weight.shape[0]
        return cls(model.config.get_text_config(), getattr(model, "generation_config", None), rows)


class Encoder:
    """`limit` is the model's context in tokens; `size` counts real tokens, without padding rows.

    `ends` holds every token that ends an output. `model` may be a `ModelSpec`, and `template_settings`
    are those of an earlier run.
    """

    def __init__(
        self, tokenizer: Any, model: Any, bos: bool, template_settings: Mapping[str, Any] | None = None
    ) -> None:
        self.tokenizer = tokenizer
        spec = model if isinstance(model, ModelSpec) else ModelSpec.of(model)
        limits = (getattr(spec.config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        self.limit: int = next((limit for limit in limits if limit and limit > 0), 10**9)
        self._rows = spec.rows
        self.size = min(len(tokenizer), self._rows, getattr(spec.config, "vocab_size", self._rows))
        self._template = ChatTemplate(tokenizer, template_settings)
        self._last_turn: tuple[tuple[str, str], AssistantTurn] | None = None
        self._warned: set[str] = set()
        ends = getattr(spec.generation_config, "eos_token_id", None)
        ends = [*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id]
        stops = frozenset(token for token in ends if token is not None and token < self._rows)
        eos = tokenizer.eos_token_id
        self.end_of_text: int | None = eos if eos in stops else min(stops, default=None)
        self.turn_ends = self._find_turn_ends(stops)
        self.ends = stops | {token for token in self.turn_ends if token is not None}
        self.bos = bos
        self._bos_token = self._find_bos(bos)
        # What the tokenizer puts in front. What it appends would end the text before the answer.
        whole, bare = tokenizer.encode("a"), self._plain("a")
        self._opening = tuple(whole[: whole.index(bare[0])]) if bare and bare[0] in whole else ()

    def _find_turn_ends(self, stops: frozenset[int]) -> TurnEnds:
        if not self.is_chat:
            return TurnEnds(self.end_of_text, self.end_of_text)
        added = self.tokenizer.added_tokens_decoder
        tokens = [token for token in (*added, *stops) if token < self._rows]
        names = {name: token for token in tokens if (name := self.decode([token])).strip()}
        special = {token for token in added if added[token].special}
        return EndFinder(self._template, names, special, stops).find(self.end_of_text)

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

    @property
    def template_settings(self) -> dict[str, Any]:
        """What a server must set to feed the model as it was measured, such as thinking off and the date."""
        return dict(self._template.settings) if self.is_chat else {}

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
        turn = self._turn(prompt, where)
        return turn.opening if prompt.wants_whole_reply else turn.begun(prompt.opening)

    def _turn(self, prompt: Prompt, where: str) -> AssistantTurn:
        """The last one is kept, since a row asks for it for its answer and for each distractor."""
        if not self.is_chat:
            raise InputError(
                f"{where}: chat messages need a chat template, and this model has none. "
                "Use an instruction-tuned model, or raw text as `prompt`."
            )
        if not prompt.wants_whole_reply:
            if prompt.messages[-1].get("tool_calls"):
                raise InputError(
                    f"{where}: the prompt ends with a tool call. Add the tool's result after it."
                )
            prompt = replace(prompt, messages=prompt.messages[:-1])
        if not prompt.messages:
            raise InputError(f"{where}: the chat has no turn before the assistant's.")
        # The order of keys shows in a rendering, so `Prompt.key`, which ignores it, will not do.
        key = repr(prompt), where
        if self._last_turn is None or self._last_turn[0] != key:
            self._last_turn = key, AssistantTurn(self._template, prompt, where, self._warned)
        return self._last_turn[1]

    def reply(self, prompt: Prompt, answer: str | Message, where: str, whole: bool = True) -> Reply:
        """What the served model must write after `render(prompt)`.

        No end is due after raw text, or in a turn that the prompt has begun, unless the answer ends with
        one. Without `whole`, neither is it due after a chat reply, which then only has to start so.
        """
        if isinstance(answer, str):
            answer, end = self._without_end(answer)
            if not prompt.wants_whole_reply:
                return Reply(answer, end)
            whole, answer = whole or end is not None, {"role": "assistant", "content": answer}
        elif not prompt.wants_whole_reply:
            raise InputError(f"{where}: a tool call is a whole turn, so it must follow a user or tool turn.")
        return self._whole_turn(prompt, answer, where, whole)

    def _whole_turn(self, prompt: Prompt, answer: Message, where: str, whole: bool) -> Reply:
        content = answer.get("content") or ""
        if early := [marker for marker in self._end_markers if marker in content]:
            raise InputError(f"{where}: the reply holds {early[0]}, where the model would stop. Remove it.")
        turn = self._turn(prompt, where)
        written, calls = turn.written(answer), calls_of(answer)
        text, end = self._up_to_end(written)
        parts = content.strip(), *(call.name for call in calls)
        if any(part in written and part not in text for part in parts):
            raise InputError(f"{where}: the chat template ends the turn before it has written the reply.")
        if calls:
            text, end = (text.rstrip(), self.turn_ends.call) if end is None else (text, end)
            return Reply(text, end if whole else None)
        trail = self._up_to_end(turn.trail).text
        if not whole:
            return Reply(text.removesuffix(trail), None)
        if end is None:
            # Without an end token of the template's, its last line break only parts this turn from the next.
            return Reply(text.removesuffix(trail) + trail.rstrip(), self.turn_ends.reply)
        return Reply(text, end)

    def parse_reply(self, prompt: Prompt, text: str) -> Message:
        """`reply` in reverse: the turn, in OpenAI's form, that the model means by writing `text`.

        A malformed call stays in the content, and so does any call if the prompt lists no tools.
        """
        if not prompt.messages:
            return turn_of(text)
        text = prompt.opening + text
        return self.parser.turn(text, prompt.tools) if prompt.tools else turn_of(self.parser.prose(text))

    @cached_property
    def parser(self) -> ReplyParser:
        def write(turn: Message, tools: Tools) -> str:
            # Made-up tools that the template hides would earn a warning about the user's rows.
            is_shown = self._template.shows_tools([QUESTION], tools, "A probe")
            prompt = Prompt(messages=(QUESTION,), tools=tuple(tools) if is_shown else ())
            return self.reply(prompt, turn, "A probe").text

        return ReplyParser(write)

    @cached_property
    def _end_markers(self) -> dict[str, int]:
        return {marker: end for end in sorted(self.ends) if (marker := self.decode([end])).strip()}

    def _without_end(self, text: str) -> Reply:
        for marker, end in self._end_markers.items():
            if text.endswith(marker):
                return Reply(text.removesuffix(marker), end)
        return Reply(text, None)

    def _up_to_end(self, text: str) -> Reply:
        places = [(text.index(marker), end) for marker, end in self._end_markers.items() if marker in text]
        place, end = min(places, default=(len(text), None))
        return Reply(text[:place], end)

    def fed_text(self, prompt: Prompt, where: str = "The prompt") -> str:
        """`render`, after the special tokens that encoding puts in front."""
        text, tokens = self.render(prompt, where), self.prompt_tokens(prompt, where)
        return self.decode(tokens[: max(0, len(tokens) - len(self._plain(text)))]) + text

    def prompt_tokens(self, prompt: Prompt, where: str = "The prompt") -> Tokens:
        """Refuses a prompt that leaves no room for another token."""
        tokens = self.encode(self.render(prompt, where), bool(prompt.messages), where)
        if not tokens:
            raise InputError(f"{where} is empty, so the model has nothing to continue. Add text, or --bos.")
        self.check_length(len(tokens) + 1, where)
        return tokens

    def check_length(self, tokens: int, where: str) -> None:
        if tokens > self.limit:
            raise InputError(
                f"{where} needs {tokens:,} tokens, past the model's context of {self.limit:,}. Shorten it."
            )

    def split(self, prompt: Prompt, answers: Sequence[str], where: str) -> tuple[Tokens, list[Tokens]]:
        """A context, and each answer's tokens after it.

        Prompt and answer are encoded jointly. Where one token spans the border, the context ends
        before that token, for all the answers alike. But a server feeds a chat's header whole, so a
        whole reply always starts after it.
        """
        text, templated = self.render(prompt, where), bool(prompt.messages)
        alone = self.prompt_tokens(prompt, where)
        joint = [self.encode(text + answer, templated, where) for answer in answers]
        # Nothing could predict a spanning token that is the very first.
        if prompt.wants_whole_reply or shared_length(alone, *joint) == 0:
            joint = [
                tokens if tokens[: len(alone)] == alone else alone + self.after_break(answer)
                for tokens, answer in zip(joint, answers, strict=True)
            ]
        shared = shared_length(alone, *joint)
        if any(answer and len(tokens) == shared for tokens, answer in zip(joint, answers, strict=True)):
            raise InputError(f"{where}: the tokenizer drops this answer entirely, so it cannot be scored.")
        self.check_length(max(map(len, joint)), where)
        return alone[:shared], [tokens[shared:] for tokens in joint]

    def after_break(self, text: str) -> Tokens:
        """Tokens for `text` without the leading space that SentencePiece invents."""
        for before in "\n0":
            anchor, tokens = self._plain(before), self._plain(before + text)
            if tokens[: len(anchor)] == anchor:
                return tokens[len(anchor) :]
        return self._plain(text)

    def decode(self, tokens: Sequence[int]) -> str:
        if max(tokens, default=0) >= self.size:
            tokens = [token for token in tokens if token < len(self.tokenizer)]
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def continuation(self, context: Sequence[int], tokens: Sequence[int]) -> str:
        """The text that `tokens` add to `context`. Decoded alone, they could lose a leading space."""
        start = max(0, len(context) - _ANCHOR_TOKENS)
        # An anchor that starts inside a character can spoil the whole run of byte tokens after it.
        earliest = max(0, len(context) - 2 * _ANCHOR_TOKENS)
        while start > earliest and self.decode(context[start:])[:1] == "\ufffd":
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
