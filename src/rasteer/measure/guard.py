"""Guard text: what a patch must leave alone. Mostly it is the model's own samples."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rasteer.errors import log
from rasteer.measure.examples import Example
from rasteer.measure.starts import CODE, PROSE, QUESTIONS
from rasteer.model.batching import Span
from rasteer.model.encoding import Encoder, Tokens
from rasteer.model.generation import generate_tokens
from rasteer.model.runner import Runner
from rasteer.storage import cached_json, digest
from rasteer.tasks import Prompt

PASSAGE_TOKENS = 48
GUARD_TOKENS = 4096
LABELS = 8
_HELD_OUT = {"choose": 24, "verdict": 40}
_KEEP_CHUNK = 128
_NEIGHBOURS = 32
_NEIGHBOUR_TOKENS = 8
_NEIGHBOUR_REACH = 24


@dataclass(frozen=True, slots=True)
class Passage:
    """The predictions of `tokens[start:]` are guarded.

    `labels` is [guarded tokens, LABELS]: fresh samples of each prediction, where they came for free.
    """

    tokens: Tokens
    start: int = 1
    labels: np.ndarray | None = field(default=None, compare=False)

    def __len__(self) -> int:
        return len(self.tokens) - self.start

    def spans(self) -> list[Span]:
        return [Span(self.tokens[:-1], self.start - 1)]


def hash_passages(passages: Sequence[Passage]) -> str:
    return digest([(passage.tokens, passage.start) for passage in passages])


@dataclass(frozen=True)
class Guard:
    """Three parts that share no text: one to fit on, one to choose by, and one for the verdict.

    The parts in `together` are written at once, since one large batch is much faster than several small
    ones. That does not change their text.
    """

    runner: Runner
    seed: int = 0
    keep: Sequence[Passage] = ()
    tokens: int = GUARD_TOKENS
    together: tuple[str, ...] = ()

    def samples(self, part: str, attempt: int = 0) -> list[Passage]:
        """The model's own text. Each `attempt` is a new draw, for a patch that the last one shaped."""
        parts = self.together if part in self.together and not attempt else (part,)
        pool = starts(self.runner.encoder)
        plans = [(name, *plan) for name in parts for plan in self._plans(pool, name, attempt)]
        names, openings, seeds = zip(*plans, strict=True)
        passages = _continued(self.runner, "guard", openings, PASSAGE_TOKENS, seeds)
        return [passage for name, passage in zip(names, passages, strict=True) if name == part]

    def _plans(self, pool: list[Tokens], part: str, attempt: int) -> list[tuple[Tokens, tuple[int, int]]]:
        """The opening and the seed of each passage."""
        count = _HELD_OUT.get(part) or max(1, self.tokens // PASSAGE_TOKENS)
        seed = int(digest(self.seed, part, attempt), 16)
        shuffled = list(pool)
        random.Random(seed).shuffle(shuffled)
        return [(shuffled[index % len(shuffled)], (seed, index)) for index in range(count)]

    def kept(self, part: str) -> list[Passage]:
        """The user's text. A fifth goes to each held-out part, once there are five passages."""
        turns = ("fit", "fit", "fit", "choose", "verdict") if len(self.keep) >= 5 else ("fit",)
        return [passage for index, passage in enumerate(self.keep) if turns[index % len(turns)] == part]

    def held_out(self, part: str, attempt: int = 0) -> list[Passage]:
        return self.samples(part, attempt) + self.kept(part)

    def neighbourhood(self, examples: Sequence[Example]) -> list[Passage]:
        """Train prompts, cut at an earlier token and continued. The tokens before the cut are guarded too."""
        chance = random.Random(self.seed)
        usable = [example.context for example in examples if len(example.context) > 1]
        chosen = chance.sample(usable, min(_NEIGHBOURS, len(usable)))
        cuts = [tokens[: chance.randint(max(1, len(tokens) - 6), len(tokens) - 1)] for tokens in chosen]
        passages = _continued(self.runner, "neighbourhood", cuts, _NEIGHBOUR_TOKENS, self.seed)
        return [Passage(passage.tokens, max(1, passage.start - _NEIGHBOUR_REACH)) for passage in passages]


def starts(encoder: Encoder) -> list[Tokens]:
    """Prose, code and chat openings, the last through the chat template if there is one."""
    prompts = [Prompt(text) for text in PROSE + CODE]
    for question in QUESTIONS:
        turn = Prompt(messages=({"role": "user", "content": question},))
        prompts.append(turn if encoder.is_chat else Prompt(f"Q: {question}\nA:"))
    tokens = (encoder.encode(encoder.render(prompt), bool(prompt.messages)) for prompt in prompts)
    return [own[: encoder.limit // 2] for own in tokens if own]


def _continued(
    runner: Runner, stage: str, openings: Sequence[Tokens], length: int, seed: int | Sequence[tuple[int, int]]
) -> list[Passage]:
    def build() -> list[tuple]:
        found = generate_tokens(
            runner,
            openings,
            length,
            temperature=1.0,
            seed=seed,
            stop_at_end=False,
            extra_draws=LABELS,
            label="Writing guard text",
        )
        return [(one.tokens, one.draws.tolist()) for one in found]

    samples = cached_json(stage, (runner.key, openings, length, seed, LABELS), build)
    return [
        Passage((*opening, *tokens), len(opening), np.array(draws))
        for opening, (tokens, draws) in zip(openings, samples, strict=True)
    ]


def text_passages(encoder: Encoder, texts: Sequence[str], longest: int = _KEEP_CHUNK) -> list[Passage]:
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


def keep_passages(
    encoder: Encoder, texts: Sequence[str], rows: Sequence[Example], most: int
) -> list[Passage]:
    """The user's `--keep` text and rows, thinned evenly to about `most` tokens."""
    passages = text_passages(encoder, texts)
    for row in rows:
        passages.append(Passage(row.context + row.answer.tokens, max(1, len(row.context) - _NEIGHBOUR_REACH)))
    stride = -(-sum(map(len, passages)) // most)
    if stride > 1:
        log.info(
            "The kept text is long, so one passage in %d is guarded; --guard-tokens raises that.", stride
        )
    return passages[:: max(stride, 1)]
