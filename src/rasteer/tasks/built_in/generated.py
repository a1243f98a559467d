"""The paper's two synthetic tasks."""

import random

from rasteer.tasks.rows import Prompt, Row

_SPLITS = ["train"] * 350 + ["dev"] * 150 + ["test"] * 150
_LARGEST = 999


def parens(seed: int) -> list[Row]:
    """Close a call to `print` around up to three calls to `str`."""
    generator = random.Random(seed)
    rows = []
    for depth in range(1, 5):
        examples = [
            (f"#print the string {number}\nprint({'str(' * (depth - 1)}{number}", ")" * depth)
            for number in generator.sample(range(100, _LARGEST + 1), len(_SPLITS))
        ]
        rows += _rows("parens", f"{depth}-paren", examples)
    return rows


def arithmetic(seed: int) -> list[Row]:
    """Two operands; they and the answer are whole numbers from 0 to 999."""
    generator = random.Random(seed)
    rows = []
    for operator in "+-*/":
        examples: dict[str, str] = {}
        while len(examples) < len(_SPLITS):
            left, right, result = _draw(operator, generator)
            examples[f"{left} {operator} {right} ="] = f" {result}"
        # Sums that are drawn more often come earlier, and would gather in train.
        rows += _rows("arithmetic", operator, generator.sample(list(examples.items()), len(examples)))
    return rows


def _draw(operator: str, generator: random.Random) -> tuple[int, int, int]:
    if operator in "+-":
        first = generator.randint(0, _LARGEST)
        second = generator.randint(0, _LARGEST - first)
        whole = first + second
    else:
        # A factor of 0 or 1 would only test copying.
        small = generator.randint(2, int(_LARGEST**0.5))
        first, second = generator.sample([small, generator.randint(2, _LARGEST // small)], 2)
        whole = first * second
    return (first, second, whole) if operator in "+*" else (whole, first, second)


def _rows(task: str, group: str, examples: list[tuple[str, str]]) -> list[Row]:
    return [
        Row(Prompt(prompt), answer, group=group, split=split, where=f"{task}, group {group}, row {number}")
        for number, ((prompt, answer), split) in enumerate(zip(examples, _SPLITS, strict=True), 1)
    ]
