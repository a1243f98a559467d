"""What `repair` reaches with default options: the tables of docs/results.md.

Accuracy is on test rows. KL is on human text that nothing is fitted or tuned on.
"""

import argparse
import json
import random
from collections import Counter
from pathlib import Path

import rasteer

GPT2, DISTIL = "openai-community/gpt2", "distilbert/distilgpt2"
PYTHIA, SMOL = "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct"
CLOSERS = [")" * count for count in (1, 2, 3, 4)]


def parens(data: Path) -> list[dict]:
    return [json.loads(line) for line in (data / "parens-paper.jsonl").read_text().splitlines()]


def agreement(data: Path) -> Path:
    return data / "agreement.jsonl"


def mislabelled(data: Path) -> list[dict]:
    rows, rng = parens(data), random.Random(0)
    train = [row for row in rows if row["split"] == "train"]
    for row in rng.sample(train, len(train) // 10):
        row["answer"] = rng.choice([other for other in CLOSERS if other != row["answer"]])
    return rows


def random_labels(data: Path) -> list[dict]:
    rng = random.Random(0)
    return [{"prompt": row["prompt"], "answer": rng.choice(CLOSERS)} for row in parens(data)[::3]]


def few(count: int):
    """Only the first `count` train rows of each group."""

    def rows(data: Path) -> list[dict]:
        kept, seen = [], Counter()
        for row in parens(data):
            seen[row["group"]] += row["split"] == "train"
            if row["split"] != "train" or seen[row["group"]] <= count:
                kept.append(row)
        return kept

    return rows


def two_digit_pairs() -> list[tuple[int, int]]:
    return random.Random(0).sample([(a, b) for a in range(10, 100) for b in range(10, 100)], 1000)


def addition(_: Path) -> list[dict]:
    shots = "7 + 3 = 10\n45 + 21 = 66\n"
    return [{"prompt": f"{shots}{a} + {b} =", "answer": f" {a + b}"} for a, b in two_digit_pairs()]


def subtraction(_: Path) -> list[dict]:
    return [
        {"prompt": f"{max(pair)} - {min(pair)} =", "answer": f" {max(pair) - min(pair)}"}
        for pair in two_digit_pairs()
    ]


RUNS = {
    "gpt2-parens": (GPT2, parens, {}),
    "gpt2-parens-tokens": (GPT2, parens, {"match": "tokens"}),
    "pythia-parens": (PYTHIA, parens, {}),
    "distilgpt2-parens": (DISTIL, parens, {}),
    "gpt2-agreement": (GPT2, agreement, {}),
    "smollm2-addition": (SMOL, addition, {}),
    "gpt2-wrong-labels": (GPT2, mislabelled, {}),
    "gpt2-random-labels": (GPT2, random_labels, {}),
    "smollm2-subtraction": (SMOL, subtraction, {}),
    **{f"gpt2-{count}-rows": (GPT2, few(count), {}) for count in (4, 16, 64)},
    "gpt2-adapt": (GPT2, parens, {"method": "adapt"}),
    "gpt2-rank": (GPT2, parens, {"method": "rank", "match": "tokens", "max_kl": 0.05}),
}


def percentages(groups: dict[str, float]) -> str:
    return " / ".join(f"{100 * groups[name]:.3g}" for name in sorted(groups))


def table_row(name: str, result, data: Path) -> str:
    cells = [name, percentages(result.before.groups)]
    if result.repaired:
        human = rasteer.check(result.patch, text=data / "wikitext.txt").kl
        cells += [
            percentages(result.after.groups),
            f"{human:.2g}",
            f"{result.kl:.2g}",
            str(result.size["numbers"]),
        ]
    else:
        cells += [f"no repair: {result.message}", "", "", ""]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds parens-paper.jsonl, agreement.jsonl and wikitext.txt")
    parser.add_argument("runs", nargs="*", help=f"by default all of: {', '.join(RUNS)}")
    parser.add_argument("--save", type=Path, help="keep each run's result in this folder")
    arguments = parser.parse_args()
    if unknown := set(arguments.runs) - set(RUNS):
        parser.error(f"unknown run {min(unknown)}")
    print("| run | before, % | after, % | KL, WikiText | KL, guard | numbers |\n|---|---|---|---|---|---|")
    for name in arguments.runs or RUNS:
        model, task, options = RUNS[name]
        output = arguments.save / name if arguments.save else None
        result = rasteer.repair(model, task(arguments.data), output=output, force=True, **options)
        print(table_row(name, result, arguments.data), flush=True)


if __name__ == "__main__":
    main()
