"""Results of any size and shape, built without a model."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from rasteer.commands.diagnose.result import Diagnosis
from rasteer.commands.evaluate.result import Evaluation
from rasteer.commands.explain.result import Explanation
from rasteer.commands.repair.result import Repair
from rasteer.commands.sweep.result import Sweep
from rasteer.diagnosis.lens.scores import Ranking, Scores
from rasteer.diagnosis.records import Culprits, Description, Excerpt
from rasteer.model.anatomy.shape import Shape
from rasteer.patches.patch import Patch

SMALL = Shape(32, (4,) * 3, (48,) * 3)
GROUPS = ["easy", "hard", "other"]
LONG_GROUPS = [f"subject and verb across a long relative clause with attractors, kind {n}" for n in range(20)]
LONG_PROMPT = "The keys to the cabinet,\tsaid the porter,\n  " * 14
HOSTILE = "=1+1 </svg><script>alert(1)</script><img src=x onerror=alert(1)> "
HOSTILE += "[red]:smile: $\\frac$ \x1b[2J\u202e\ud800 \"中'"
ROWS = 50


def diagnosis(shape=SMALL, groups=GROUPS, components="both", word="x", **changes):
    generator, span = np.random.default_rng(0), shape.span(components)
    size = span.stop - span.start
    precision, recall = generator.random((2, size), dtype=np.float32) ** 2
    scores = Scores(
        shape,
        components,
        groups,
        right=generator.integers(0, ROWS + 1, (size, len(groups)), dtype=np.int16),
        rows=np.full(len(groups), ROWS),
        precision=precision,
        recall=recall,
        f1=(precision + recall) / 2,
        contribution=generator.normal(0, 0.1, size).astype(np.float32),
        near_top=np.ones(size, bool),
        failed=np.arange(ROWS * len(groups)) % 3 == 0,
        gap=np.array([-1.5]),
        sound=np.arange(size) % 50 == 1,
        above_chance=generator.random(size, dtype=np.float32),
        tested=np.array([ROWS]),
    )
    rows = dict.fromkeys(("train", "dev", "test"), ROWS * len(groups))
    return Diagnosis(
        model={"name": f"org/{word}", "shape": shape.to_dict(), "skipped": []},
        task={"name": f"{word}.jsonl", "hash": "abc", "rows": rows, "groups": groups, "warnings": []},
        scores=replace(scores, **changes),
        ranking=Ranking(),
        promotion_threshold=0.5,
        top=20,
        promotes={scores.name(index): [word, " )", "\n"] for index in range(min(size, 200))},
        command="rasteer diagnose org/x x.jsonl --dtype bfloat16",
        descriptions={
            scores.name(index): Description([word], [" )"], [Excerpt(word, word)])
            for index in range(min(size, 200))
        },
        culprits=Culprits([scores.name(0)], False, 100, 40, 30, 2, 0.3, 1.0),
    )


def evaluation(groups=GROUPS, share=0.6, respelled=0, split="test", match="text"):
    """`share` of the first group is right by text, and a little less of each later one."""
    by_text = {group: share - 0.02 * (index % 10) for index, group in enumerate(groups)}
    by_tokens = {group: own - respelled / ROWS for group, own in by_text.items()}
    measures = {
        name: {"accuracy": sum(own.values()) / len(own), "groups": own}
        for name, own in (("by_text", by_text), ("by_tokens", by_tokens))
    }
    asked = measures[f"by_{match}"]
    return Evaluation(
        **asked,
        **measures,
        split=split,
        match=match,
        rows=ROWS * len(groups),
        interval=[asked["accuracy"] - 0.05, asked["accuracy"] + 0.01],
        respelled=respelled * len(groups),
        group_rows=dict.fromkeys(groups, ROWS),
        group_intervals={group: [own - 0.1, own + 0.02] for group, own in asked["groups"].items()},
        group_respelled=dict.fromkeys(groups, respelled),
    )


def candidate(size, kl, accuracy, rows, measured=True, chosen=False):
    figures = {"kl": kl, "kl_measured": measured, "accuracy": accuracy, "rows": rows, "chosen": chosen}
    return {"label": f"{size} gains", "size": size, **figures}


def repair(shape=SMALL, groups=GROUPS, word="x", prompt="f(g(1", respelled=0, size=30):
    names = [shape.name(at) for at in np.linspace(0, shape.size - 1, size, dtype=int).tolist()]
    gains = dict(zip(names, np.random.default_rng(1).uniform(0, 3, size).round(3).tolist(), strict=True))
    heads = {name: gain for name, gain in gains.items() if "H" in name}
    patch = Patch({"name": f"org/{word}"}, heads, {n: gain for n, gain in gains.items() if n not in heads})
    row = {"prompt": prompt, "answer": " " + word, "group": groups[0], "before": "\n", "after": " " + word}
    rows, free = ROWS * len(groups), {"repetition": 0.25, "stopped": 0.5}
    return Repair(
        repaired=True,
        ship="yes",
        reason=None,
        message=f"Accuracy rose on {word}.",
        advice=[],
        split="test",
        before=evaluation(groups, 0.6, respelled),
        after=evaluation(groups, 0.98),
        options={"method": "fit", "max_kl": 0.01, "seed": 0},
        command="rasteer repair org/x x.jsonl --trust-remote-code",
        diagnosis=diagnosis(shape, groups, word=word),
        kl=0.00123,
        fixed=59,
        broken=2,
        size={"heads": len(heads), "neurons": size - len(heads), "bytes": 2100},
        verdict={
            "basis": "dev",
            "rows": rows,
            "errors": 20,
            "fixed": 18,
            "broken": 1,
            "p_value": 0.002,
            "candidates": 3,
        },
        over_production={"before": 0.011, "after": 0.034, "places": 400},
        generation={"prompts": 16, "tokens": 32, "degraded": False, "before": free, "after": free},
        kept={"kl": 0.0004, "held_out": True, "rows": 10, "before": 1.0, "after": 0.9},
        candidates=[
            candidate(size, 0.001, 0.97, rows, chosen=True),
            candidate(8, 0.0002, 0.7, 48, measured=False),
            candidate(9, 0.05, None, 0, measured=False),
            candidate(0, None, None, 0, measured=False),
        ],
        examples={"fixed": [row] * 8, "broken": [], "still_wrong": [row | {"after": ""}]},
        passages=[{"opening": word, "tokens": [" a", "\n", word], "token_kl": [0, 0.01, 0.2], "kl": 0.07}],
        leading_gains=[{"name": n, "gain": gains[n], "effect": 0.1, "promotes": [word]} for n in names[:5]],
        warnings=[f"A doubt about {word}."],
        patch=patch,
        folder=Path("my runs/one"),
    )


def no_repair(reason="chance"):
    made = repair()
    kept = ("split", "before", "options", "command", "diagnosis", "verdict", "folder")
    return Repair(
        repaired=False,
        reason=reason,
        message="The best patch fixes 2 of 20 errors.",
        advice=["Add more rows."],
        candidates=[own | {"chosen": False} for own in made.candidates],
        examples={"fixed": [], "broken": [], "still_wrong": made.examples["still_wrong"]},
        **{name: getattr(made, name) for name in kept},
    )


def explanation(word="x", parts=12):
    def account(gain):
        listed = [
            {
                "name": f"L1{'HN'[n % 2]}{n}",
                "contribution": gain * push,
                "promotes": [word, " a"],
                "gain": gain,
            }
            for n, push in enumerate(np.linspace(1, -1.2, parts).tolist())
        ]
        rest = {"other_heads": 0.3, "other_neurons": -0.2, "remainder": 0.05}
        total = sum(part["contribution"] for part in listed) + sum(rest.values())
        said = {"says": word, "ended": False, "correct": False, "respelled": False}
        causes = [{"name": "L0H1", "effect": -2.0}, {"name": "L0N7", "effect": 0.5}]
        tokens = [{"text": "a b\n", "effect": 0.2, "span": 1}, {"text": word, "effect": -1.0, "span": 1}]
        said |= {"causes": causes, "head_causes": causes[:1], "tokens": tokens}
        return {"parts": listed, "logit_difference": total, **rest, **said}

    return Explanation(word, f"a b\n{word}", word, word, word, " no", account(1.0), account(0.5))


def sweep(word="x"):
    points = [
        {"k": k, "gain": gain, "accuracy": 0.5 + k / 100, "groups": {word: 0.5}, "kl": k * (gain - 1) / 1000}
        for k in (5, 10, 20)
        for gain in (1.0, 2.0)
    ]
    return Sweep(word, word, "heads", evaluation([word]), points)
