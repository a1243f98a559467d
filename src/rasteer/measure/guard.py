"""Guard text: what a patch must leave alone. Mostly it is the model's own samples."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rasteer.config.guard import GUARD
from rasteer.config.shared import BudgetOptions
from rasteer.errors import log
from rasteer.measure.examples import Example
from rasteer.measure.guard_prompts import chat_openings, text_openings
from rasteer.model.chat.encoding import Encoder, Tokens
from rasteer.model.execution.batching import Span
from rasteer.model.execution.generation import generate_tokens
from rasteer.model.execution.runner import Runner
from rasteer.storage import cached_json, digest
from rasteer.tasks import SYSTEM_ROLES, Prompt

Seed = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Passage:
    """The predictions of `tokens[start:]` are guarded.

    `labels` is [guarded tokens, GUARD.labels]: fresh samples of each prediction, where they came for free.
    """

    tokens: Tokens
    start: int = 1
    labels: np.ndarray | None = field(default=None, compare=False)

    def __len__(self) -> int:
        return len(self.tokens) - self.start

    def spans(self) -> list[Span]:
        return [Span(self.tokens[:-1], self.start - 1)]


def answer_passage(example: Example) -> Passage:
    """The answer's own tokens, without distractors or the token after it."""
    return Passage(example.context + example.answer.tokens, len(example.context))


def reply_passage(encoder: Encoder, prompt: Tokens, reply: Tokens, ended: bool) -> Passage:
    """With the usual end of turn, if the model wrote one. Which it wrote is not recorded."""
    usual = encoder.turn_ends.reply
    end = (min(encoder.ends) if usual is None else usual,) if ended and encoder.ends else ()
    return Passage(prompt + reply + end, len(prompt))


def guarded_tokens(passages: Sequence[Passage]) -> list[int]:
    return [token for passage in passages for token in passage.tokens[passage.start :]]


def hash_passages(passages: Sequence[Passage]) -> str:
    return digest([(passage.tokens, passage.start) for passage in passages])


@dataclass(frozen=True)
class Guard:
    """Three parts that share no text: one to fit on, one to choose by, and one for the verdict.

    The parts in `together` are written at once, since one large batch is much faster than several small
    ones. That does not change their text. `traffic` is fitted on like the user's text to `keep`.
    """

    runner: Runner
    seed: int = 0
    keep: Sequence[Passage] = ()
    tokens: int = BudgetOptions().guard_tokens
    together: tuple[str, ...] = ()
    traffic: Sequence[Passage] = ()
    _written: dict[tuple[str, int], list[Passage]] = field(default_factory=dict, init=False, compare=False)

    def samples(self, part: str, attempt: int = 0) -> list[Passage]:
        """The model's own text. Each `attempt` is a new draw, for a patch that the last one shaped."""
        if (part, attempt) not in self._written:
            self._written[part, attempt] = self._write(part, attempt)
        return list(self._written[part, attempt])

    def _write(self, part: str, attempt: int) -> list[Passage]:
        parts = self.together if part in self.together and not attempt else (part,)
        written = []
        for is_chat in (True, False) if self.runner.encoder.is_chat else (False,):
            plans = [(name, *plan) for name in parts for plan in self._plans(name, attempt, is_chat)]
            names, openings, seeds = zip(*plans, strict=True)
            passages = _continued(self.runner, "guard", openings, seeds, _length(is_chat), is_chat)
            written += [passage for name, passage in zip(names, passages, strict=True) if name == part]
        return written

    def _plans(self, part: str, attempt: int, is_chat: bool) -> list[tuple[Tokens, Seed]]:
        """The opening and the seed of each passage."""
        seed = int(digest(self.seed, part, attempt), 16) + is_chat
        encoder = self.runner.encoder
        openings = chat_openings(encoder, part) if is_chat else text_openings(encoder)
        random.Random(seed).shuffle(openings)
        count = self._count(part, is_chat, len(openings))
        return [(openings[n % len(openings)], (seed, n)) for n in range(count)]

    def _count(self, part: str, is_chat: bool, openings: int) -> int:
        if not self.runner.encoder.is_chat:
            return GUARD.held_out_passages.get(part) or max(1, self.tokens // GUARD.passage_tokens)
        if part not in GUARD.passages_beside_chats:
            share = GUARD.chat_share if is_chat else 1 - GUARD.chat_share
            return max(1, int(share * self.tokens / _length(is_chat)))
        return openings if is_chat else GUARD.passages_beside_chats[part]

    def long_replies(self) -> list[Passage]:
        """To the train part's requests, whose usual replies are too short to show how a sentence ends."""
        if not self.runner.encoder.is_chat:
            return []
        plans = self._plans("train", 1, True)[: max(1, self.tokens // GUARD.long_reply_tokens)]
        openings, seeds = zip(*plans, strict=True)
        return _continued(self.runner, "guard", openings, seeds, GUARD.long_reply_tokens, True)

    def kept(self, part: str) -> list[Passage]:
        return [*self.kept_text(part), *(self.traffic if part == "train" else ())]

    def kept_text(self, part: str) -> list[Passage]:
        """The user's text. A fifth goes to each held-out part, once there are five passages."""
        turns = ("train", "train", "train", "choose", "verdict") if len(self.keep) >= 5 else ("train",)
        return [passage for index, passage in enumerate(self.keep) if turns[index % len(turns)] == part]

    def held_out(self, part: str, attempt: int = 0) -> list[Passage]:
        return self.samples(part, attempt) + self.kept(part)

    def neighbourhood(self, examples: Sequence[Example]) -> list[Passage]:
        """Text that is like the task, but is not the task."""
        rng = random.Random(self.seed)
        if any(example.answer.ends_turn for example in examples):
            return self._uninstructed(examples, rng)
        usable = [example.context for example in examples if len(example.context) > 1]
        chosen = rng.sample(usable, min(GUARD.neighbours, len(usable)))
        cuts = [tokens[: rng.randint(max(1, len(tokens) - 6), len(tokens) - 1)] for tokens in chosen]
        # Train prompts, cut at an earlier token and continued. The tokens before the cut are guarded too.
        passages = _continued(self.runner, "neighbourhood", cuts, self.seed, GUARD.neighbour_tokens)
        return [Passage(passage.tokens, max(1, passage.start - GUARD.reach)) for passage in passages]

    def _uninstructed(self, examples: Sequence[Example], rng: random.Random) -> list[Passage]:
        """Train rows' own messages, without the system prompt and tools that ask for the task."""
        prompts = [example.row.prompt for example in examples]
        bare = [
            Prompt(messages=prompt.messages[-1:])
            for prompt in prompts
            if prompt.messages and prompt.messages[-1]["role"] == "user"
            if prompt.tools or prompt.messages[0]["role"] in SYSTEM_ROLES
        ]
        in_task = {prompt.key for prompt in prompts}
        usable = [prompt for prompt in bare if prompt.key not in in_task]
        chosen = rng.sample(usable, min(GUARD.neighbours, len(usable)))
        openings = [self.runner.encoder.prompt_tokens(prompt) for prompt in chosen]
        return _continued(self.runner, "neighbourhood", openings, self.seed, GUARD.neighbour_tokens, True)


def _length(is_chat: bool) -> int:
    return GUARD.reply_tokens if is_chat else GUARD.passage_tokens


def _continued(
    runner: Runner,
    stage: str,
    openings: Sequence[Tokens],
    seed: int | Sequence[Seed],
    length: int,
    is_chat: bool = False,
) -> list[Passage]:
    """A chat stops after its end of turn, which is guarded too."""

    def build() -> list[tuple]:
        with runner.bf16():
            continuations = generate_tokens(
                runner,
                openings,
                length,
                temperature=1.0,
                seed=seed,
                stop_at_end=False,
                extra_draws=GUARD.labels,
                label="Writing guard chats" if is_chat else "Writing guard text",
            )
        return [(continuation.tokens, continuation.draws.tolist()) for continuation in continuations]

    samples = cached_json(stage, (runner.key, openings, length, seed, GUARD.labels), build)
    passages = [
        Passage((*opening, *tokens), len(opening), np.array(draws))
        for opening, (tokens, draws) in zip(openings, samples, strict=True)
    ]
    return [_first_turn(passage, runner.encoder) for passage in passages] if is_chat else passages


def _first_turn(passage: Passage, encoder: Encoder) -> Passage:
    assert passage.labels is not None
    reply = passage.tokens[passage.start :]
    length = next((place + 1 for place, token in enumerate(reply) if token in encoder.ends), len(reply))
    return replace(passage, tokens=passage.tokens[: passage.start + length], labels=passage.labels[:length])


def text_passages(
    encoder: Encoder, texts: Sequence[str], longest: int = GUARD.kept_passage_tokens
) -> list[Passage]:
    """Every token of the texts but the first of each, in passages of at most `longest` tokens."""
    opening = encoder.encode("")
    step = min(longest, encoder.limit) - len(opening) - 1
    passages = []
    for text in texts:
        tokens = encoder.encode(text)[len(opening) :]
        for place in range(0, max(len(tokens) - 1, 1), step):
            # Each later passage begins with the last token of the one before, which is not scored twice.
            passages.append(Passage(opening + tokens[place : place + step + 1], len(opening) + 1))
    return [passage for passage in passages if len(passage) > 0]


def row_passage(example: Example) -> Passage:
    """A row's answer. Raw text is guarded from a little before it, but a chat's prompt is the user's."""
    reach = 0 if example.answer.ends_turn else GUARD.reach
    return Passage(example.context + example.answer.tokens, max(1, len(example.context) - reach))


def keep_passages(
    encoder: Encoder, texts: Sequence[str], rows: Sequence[Example], most: int
) -> list[Passage]:
    """The user's `--keep` text and rows, thinned evenly to about `most` tokens."""
    passages = text_passages(encoder, texts) + [row_passage(row) for row in rows]
    stride = -(-sum(map(len, passages)) // most)
    if stride > 1:
        log.info(
            "The kept text is long, so one passage in %d is guarded; --guard-tokens raises that.", stride
        )
    return passages[:: max(stride, 1)]
