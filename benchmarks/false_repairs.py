"""How often `repair` passes a task that cannot be learnt, and how often one that can: docs/results.md.

The model is a tiny random Llama, and the KL budget is wide, so that only the verdict stands between a
patch and a pass. Each method takes few steps, which is enough for it to learn these rows by heart.
"""

import argparse
import random
import sys
from collections import Counter
from itertools import product
from pathlib import Path

from rasteer.commands.opening import opened
from rasteer.config.commands import RepairConfig
from rasteer.pipeline.auto import method_and_verdict
from rasteer.pipeline.inputs import encode_inputs
from rasteer.tasks import load_task

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from tiny import tiny_model, tiny_tokenizer

SIZES = (20, 40, 100, 200, 400)
KINDS = ("balanced", "imbalanced", "copies", "contradictions")
LABELS = (" red", " blue")
METHODS = {
    "fit": {"steps": 12},
    "rank": {"k": (2, 5), "gain": (1.5, 3.0)},
    "adapt": {"steps": 12},
    "auto": {"steps": 12},
}


def word(rng: random.Random) -> str:
    return "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=3))


def unlearnable(kind: str, size: int, rng: random.Random) -> list[tuple[str, str]]:
    """(prompt, label) pairs, whose labels are drawn without regard to their prompts."""
    if kind == "contradictions":
        return [(prompt, label) for prompt in (word(rng) for _ in range(size // 2)) for label in LABELS]
    if kind == "copies":
        pairs = [(word(rng), rng.choice(LABELS)) for _ in range(size // 5)]
        return [
            (" " * n + (prompt.upper() if n == 4 else prompt), label)
            for prompt, label in pairs
            for n in range(5)
        ]
    weights = (9, 1) if kind == "imbalanced" else (1, 1)
    return [(word(rng), rng.choices(LABELS, weights)[0]) for _ in range(size)]


def learnable(size: int, rng: random.Random) -> list[tuple[str, str]]:
    """The last word sets the label."""
    cues = rng.sample([" yes", " no", " is", " or", " New", " the"], 2)
    return [(word(rng) + cues[n % 2], LABELS[n % 2]) for n in range(size)]


def verdicts(runner, pairs: list[tuple[str, str]], with_distractors: bool) -> dict[str, str | None]:
    """Each method's reason, which is None for a pass. Without distractors, the base fails every row."""
    rows = [
        {
            "prompt": prompt,
            "answer": label,
            "distractors": [own for own in LABELS if own != label] * with_distractors,
        }
        for prompt, label in pairs
    ]
    shared = {"max_kl": 5.0, "guard_tokens": 256, "match": "tokens"}
    context = encode_inputs(runner, load_task(rows), [], RepairConfig(**shared)).context()
    configs = {name: RepairConfig(method=name, **shared, **own) for name, own in METHODS.items()}
    return {name: method_and_verdict(context, own, True)[1].finding.reason for name, own in configs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=10, help="tasks for each size and kind")
    repeats, passed, tried = parser.parse_args().repeats, Counter(), Counter()
    with opened((tiny_model("llama"), tiny_tokenizer(chat_template=None)), RepairConfig()) as runner:
        for repeat, size, kind in product(range(repeats), SIZES, (*KINDS, "learnable")):
            rng = random.Random(f"{repeat} {size} {kind}")
            pairs = learnable(size, rng) if kind == "learnable" else unlearnable(kind, size, rng)
            found = verdicts(runner, pairs, with_distractors=repeat % 2 == 1)
            if "nothing_to_repair" in found.values() and kind == "learnable":
                continue
            for column in (f"learnable, {size} rows",) if kind == "learnable" else (kind, "all unlearnable"):
                tried[column] += 1
                passed.update((column, name) for name, reason in found.items() if reason is None)
            print(repeat, size, kind, found, file=sys.stderr, flush=True)
    print(f"| tasks | count | {' | '.join(METHODS)} |\n|{'---|' * (len(METHODS) + 2)}")
    for column, count in sorted(tried.items()):
        print(f"| {column} | {count} | {' | '.join(str(passed[column, name]) for name in METHODS)} |")


if __name__ == "__main__":
    main()
