"""One small run of each command, and the paths of the fields in its JSON."""

import re

from plain import QUICK, colour_rows
from tiny import save_tiny, tiny_model, tiny_tokenizer

import rasteer


def paths(value, prefix=""):
    """A list's items share one path, and so do keys that name a component."""
    if isinstance(value, list):
        return {path for item in value for path in paths(item, prefix)}
    if not isinstance(value, dict):
        return set()
    items = [(prefix + re.sub(r"^L\d+[HN]\d+$", "*", key), item) for key, item in value.items()]
    return {path for key, item in items for path in (key, *paths(item, f"{key}."))}


def results_by_command(folder):
    model, rows = save_tiny(folder / "model", "llama"), colour_rows(tiny_model("llama"), tiny_tokenizer(), 60)
    log = [f"{number} It is" for number in range(30)]
    options = {"traffic": log, "max_changed": 1.0, "output": folder / "repair", **QUICK}
    repair = rasteer.repair(model, rows, method="fit", **options)
    return {
        "repair": repair,
        "patch": repair.patch,
        "check": rasteer.check(folder / "repair", text=["It is red or blue."]),
        "compare": rasteer.compare(model, rows, rows=["base", "rank"], k=[2], gain=[2.0], guard_tokens=512),
        "diagnose": rasteer.diagnose(model, rows[:40]),
        "evaluate": rasteer.evaluate(model, rows),
        "explain": rasteer.explain(model, "1 yes", " red", patch=repair.patch, max_new_tokens=2),
        "export": rasteer.export(repair.patch, "ia3", folder / "export", verify=False),
        "generate": rasteer.generate(model, "1 yes", max_new_tokens=2),
        "harvest": rasteer.harvest(model, ["f(", "g("], "brackets", max_new_tokens=2, samples=1),
        "preview": rasteer.preview(model, rows),
        "sweep": rasteer.sweep(model, rows, k=[2], gain=[2.0]),
    }
