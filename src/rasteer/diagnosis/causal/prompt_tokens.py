"""Which of a prompt's tokens cause one logit difference, measured by removing them."""

from rasteer.diagnosis.records import TokenEffect
from rasteer.model.chat.encoding import Encoder, Tokens
from rasteer.model.execution.batching import Batch, Span
from rasteer.model.execution.runner import Runner

# Every token after a change must run again. So in a longer sequence, only the last tokens are studied singly.
_LONGEST_WHOLE, _LAST_TOKENS = 64, 32
# The earlier ones are removed in as many runs as cost about this many tokens in all.
_TOKENS_FOR_RUNS, _FEWEST_RUNS = 1024, 4
_LONGEST_CHARACTER = 4


def first_studied(length: int) -> int:
    """From this token of a sequence on, tokens are removed singly, and components are silenced."""
    return 0 if length <= _LONGEST_WHOLE else length - _LAST_TOKENS


def token_effects(
    runner: Runner, prompt: Tokens, prefix: Tokens, right: int, wrong: int
) -> list[TokenEffect]:
    """Each token's `text`, its `effect`, and the `span` of tokens that were removed to measure it.

    An effect is (right logit - wrong logit) after the prompt and `prefix`, less the same without the token.
    The tokens of one span share its effect evenly. A model needs one token, so a lone one has a span of 0.
    """
    effects = dict.fromkeys(range(len(prompt)), (0.0, 0))
    if len(prompt + prefix) > 1:
        removed = _removal_effects(runner, prompt + prefix, right, wrong, _runs(len(prompt), len(prefix)))
        effects = {at: (effect / len(run), len(run)) for run, effect in removed.items() for at in run}
    texts = _texts(runner.encoder, prompt)
    return [{"text": text, "effect": effects[at][0], "span": effects[at][1]} for at, text in enumerate(texts)]


def _runs(length: int, following: int) -> list[range]:
    """The runs of a prompt to remove in turn. `following` tokens of the answer come after it."""
    start = first_studied(length)
    mean_cost = length - start // 2 + following
    count = min(start, max(_FEWEST_RUNS, _TOKENS_FOR_RUNS // mean_cost))
    early = [range(start * n // count, start * (n + 1) // count) for n in range(count)]
    return early + [range(at, at + 1) for at in range(start, length)]


def _removal_effects(
    runner: Runner, tokens: Tokens, right: int, wrong: int, runs: list[range]
) -> dict[range, float]:
    def spans(run: range) -> list[Span]:
        kept = tokens[: run.start] + tokens[run.stop :]
        return [Span(kept, len(kept) - 1)]

    def differences(removed: list[range], batch: Batch) -> list[float]:
        logits = runner.logits(batch)[[slots[0] for slots in batch.slots]]
        return (logits[:, right] - logits[:, wrong]).tolist()

    whole, *without = runner.map([range(0), *runs], spans, differences, "Removing tokens")
    return {run: whole - value for run, value in zip(runs, without, strict=True)}


def _texts(encoder: Encoder, tokens: Tokens) -> list[str]:
    """A character that is cut between tokens goes to the last of them."""
    texts, start = [], 0
    for stop in range(1, len(tokens) + 1):
        text = encoder.continuation(tokens[:start], tokens[start:stop])
        is_cut = text.endswith("\ufffd") and stop < len(tokens) and stop - start < _LONGEST_CHARACTER
        texts.append("" if is_cut else text)
        start = start if is_cut else stop
    return texts
