"""Short facts that a patch must not cost, read from margins in one pass, so that no reply is generated."""

import tomllib
from functools import cache
from importlib.resources import files

from rasteer.errors import InputError
from rasteer.measure.accuracy import score_change
from rasteer.measure.examples import encode_rows
from rasteer.measure.records import Facts, LostFact
from rasteer.model.execution.runner import Runner
from rasteer.patches.change import Change
from rasteer.tasks import Prompt, Row

# The answer's lead over every other token, in logits. A smaller one is a coin toss that any patch may flip.
_SURE_MARGIN = 1.0
_LABEL = "Asking short facts"


def short_facts(runner: Runner, change: Change) -> Facts | None:
    """None if the model's template cannot continue a reply, or its context is too short for these."""
    rows = [Row(_prompt(runner, question, start), f" {answer}") for question, start, answer in _facts()]
    try:
        examples = encode_rows(runner.encoder, rows, "tokens")
    except InputError:
        return None
    before = score_change(runner, examples, Change(), _LABEL)
    right = [index for index, outcome in enumerate(before) if outcome.by_tokens]
    after = score_change(runner, [examples[index] for index in right], change, _LABEL)
    flipped: list[LostFact] = [
        {
            "question": _facts()[index][0],
            "answer": _facts()[index][2],
            "before": before[index].margin,
            "after": outcome.margin,
        }
        for index, outcome in zip(right, after, strict=True)
        if not (outcome.by_tokens or outcome.by_text)
    ]
    lost = [fact for fact in flipped if fact["before"] >= _SURE_MARGIN]
    return {
        "asked": len(rows),
        "known": sum(before[index].margin >= _SURE_MARGIN for index in right),
        "close_calls": len(flipped) - len(lost),
        "lost": sorted(lost, key=lambda fact: fact["after"] - fact["before"]),
    }


def _prompt(runner: Runner, question: str, start: str) -> Prompt:
    if not runner.encoder.is_chat:
        return Prompt(f"{question} {start}")
    return Prompt(messages=({"role": "user", "content": question}, {"role": "assistant", "content": start}))


@cache
def _facts() -> list[list[str]]:
    return tomllib.loads((files("rasteer.measure") / "facts.toml").read_text(encoding="utf-8"))["facts"]
