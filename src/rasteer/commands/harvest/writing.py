"""The model's outputs, with the rule's verdict on each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from rasteer.measure.examples import begun, reply_context
from rasteer.model.chat.encoding import Encoder, Tokens, shared_length
from rasteer.model.execution.generation import generate_tokens
from rasteer.model.execution.runner import Runner
from rasteer.progress import progress
from rasteer.scoring.by_rule import ByRule
from rasteer.storage import cached_json, digest
from rasteer.tasks import Prompt, Row, Rule

# An interrupted run loses at most this many generations.
STAGE_SIZE = 128


@dataclass(frozen=True)
class Start:
    """Where a generation begins: `tokens` spell the prompt and then `text`, the output so far."""

    scorer: ByRule
    prompt: Prompt
    text: str
    tokens: Tokens
    room: int


@dataclass(frozen=True)
class Output:
    """`text` is the part that the rule judges, and `end` the end token's text, if the model stopped there.

    `cut_off` means that the token limit came first. `tokens` are all that followed the start.
    """

    text: str
    end: str
    passes: bool
    cut_off: bool = False
    tokens: Tokens = ()

    @property
    def spelled(self) -> str:
        return self.text + self.end


@dataclass(frozen=True, eq=False)
class Case:
    """A prompt and its greedy output. `borders` maps a place in the output to the tokens before it."""

    start: Start
    output: Output
    borders: dict[int, int]

    @property
    def prompt(self) -> Prompt:
        return self.start.prompt

    @property
    def where(self) -> str:
        return self.scorer.row.where

    @property
    def scorer(self) -> ByRule:
        return self.start.scorer

    def parting(self, other: Output) -> int:
        """The last of the model's own token borders up to which `other` says the same."""
        shared = shared_length(self.output.spelled, other.spelled)
        return max(place for place in self.borders if place <= shared)

    def start_at(self, border: int) -> Start:
        kept = self.output.tokens[: self.borders[border]]
        tokens, room = self.start.tokens + kept, self.start.room - len(kept)
        return replace(self.start, text=self.output.text[:border], tokens=tokens, room=room)


def token_borders(encoder: Encoder, context: Tokens, tokens: Tokens) -> dict[int, int]:
    """{characters: tokens before them}, leaving out borders that fall inside a character."""
    whole, borders = encoder.continuation(context, tokens), {0: 0}
    for count in range(1, len(tokens) + 1):
        text = encoder.continuation(context, tokens[:count])
        if whole.startswith(text) and not text.endswith("\ufffd"):
            borders.setdefault(len(text), count)
    return borders


class Writer:
    def __init__(self, runner: Runner, rule: Rule, max_new_tokens: int, seed: int) -> None:
        self.runner, self.encoder, self.rule = runner, runner.encoder, rule
        self.max_new_tokens, self.seed = max_new_tokens, seed

    def end_of(self, prompt: Prompt) -> str:
        """The marker that ends an output. Generation does not say which end token came."""
        end = self.encoder.turn_ends.reply if prompt.messages else self.encoder.end_of_text
        return "" if end is None else self.encoder.decode([end])

    def cases(self, rows: Sequence[Row]) -> list[Case]:
        """Every prompt is encoded first, so that one past the context is refused before any work."""
        starts = [self._start(row) for row in rows]
        cases = []
        for start, output in zip(starts, self.write(starts, "Generating"), strict=True):
            borders = token_borders(self.encoder, start.tokens, output.tokens)
            judged = {place: count for place, count in borders.items() if place <= len(output.text)}
            cases.append(Case(start, output, judged))
        return cases

    def _start(self, row: Row) -> Start:
        scorer = ByRule(self.rule.for_row(row, self.encoder.parser.turn), row, self.max_new_tokens)
        return Start(scorer, begun(row.prompt), "", reply_context(self.encoder, row), self.max_new_tokens)

    def encoded_start(self, case: Case, text: str) -> Start:
        """A start after `text` in the tokenizer's own spelling, which is the one that a repair teaches."""
        prompt = case.prompt
        tokens = self.encoder.encode(self.encoder.render(prompt) + text, bool(prompt.messages), case.where)
        room = self.max_new_tokens - len(tokens) + len(case.start.tokens)
        return replace(case.start, text=text, tokens=tokens, room=room)

    def encoded_borders(self, case: Case, text: str) -> list[int]:
        """The token borders of `text` in that spelling, where the first token may reach into the prompt."""
        tokens = self.encoded_start(case, text).tokens
        shared = shared_length(tokens, case.start.tokens)
        lead = len(self.encoder.continuation(tokens[:shared], tokens[shared:])) - len(text)
        places = token_borders(self.encoder, tokens[:shared], tokens[shared:])
        return [place - lead for place in places if place > lead]

    def write(
        self, starts: Sequence[Start], label: str, temperature: float = 0.0, turn: int = 0
    ) -> list[Output]:
        """Tokens are cached, and verdicts never are: the user's rule may have changed since."""
        order = sorted(range(len(starts)), key=lambda index: (starts[index].room, len(starts[index].tokens)))
        outputs: dict[int, Output] = {}
        with progress(label, len(starts)) as advance:
            for first in range(0, len(order), STAGE_SIZE):
                indices = order[first : first + STAGE_SIZE]
                seed = int(digest(self.seed, turn, first), 16) if temperature else 0
                written = self._stage([starts[index] for index in indices], temperature, seed)
                for index, (tokens, ended) in zip(indices, written, strict=True):
                    outputs[index] = self._judged(starts[index], tuple(tokens), ended)
                advance(len(indices))
        return [outputs[index] for index in range(len(starts))]

    def _stage(self, starts: list[Start], temperature: float, seed: int) -> list[tuple]:
        contexts, steps = [start.tokens for start in starts], max(0, *(start.room for start in starts))
        generate = partial(generate_tokens, self.runner, contexts, steps, temperature=temperature, seed=seed)
        key = self.runner.key, sorted(self.encoder.ends), contexts, steps, temperature, seed
        return cached_json("harvest", key, lambda: [(reply.tokens, reply.ended) for reply in generate()])

    def _judged(self, start: Start, tokens: Tokens, ended: bool) -> Output:
        ended, tokens = ended and len(tokens) < start.room, tokens[: max(start.room, 0)]
        whole = start.text + self.encoder.continuation(start.tokens, tokens)
        text = start.scorer.rule.clip(start.prompt.opening, whole)
        passes = start.scorer.passes(text)
        if text != whole:
            return Output(text, "", passes, False, tokens)
        return Output(text, self.end_of(start.prompt) if ended else "", passes, not ended, tokens)
