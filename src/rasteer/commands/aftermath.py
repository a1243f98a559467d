"""What a repair's result tells the reader beyond its accuracy: examples, cautions and advice."""

from collections.abc import Sequence
from typing import Any

from rasteer.diagnosis.scores import Scores
from rasteer.diagnosis.tokens import promoted_tokens
from rasteer.measure.accuracy import Outcome, score_gains
from rasteer.measure.drift import Drift, drift
from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage
from rasteer.measure.side_effects import spread_out
from rasteer.methods.candidates import Brief
from rasteer.model.runner import Runner
from rasteer.results.repair import Repair

_EXAMPLES = 8
_PASSAGES = 3
_LEADING_GAINS = 40
_SHOWN_CHARACTERS = 600


def sample_rows(
    runner: Runner,
    examples: Sequence[Example],
    before: Sequence[Outcome],
    after: Sequence[Outcome],
    match: str,
) -> dict[str, list[dict[str, Any]]]:
    def shown(example: Example, old: Outcome, new: Outcome) -> dict[str, Any]:
        prompt = runner.encoder.render(example.row.prompt)
        return {
            "prompt": prompt if len(prompt) <= _SHOWN_CHARACTERS else "…" + prompt[-_SHOWN_CHARACTERS:],
            "answer": example.answer.text[:_SHOWN_CHARACTERS],
            "group": example.row.group,
            "before": old.said[:_SHOWN_CHARACTERS],
            "after": new.said[:_SHOWN_CHARACTERS],
            "respelled": old.by_text and not old.by_tokens,
        }

    rows = sorted(zip(examples, before, after, strict=True), key=lambda row: row[0].row.group)
    kinds = {"fixed": (False, True), "broken": (True, False), "still_wrong": (False, False)}
    return {
        name: [
            shown(*row)
            for row in spread_out(
                [r for r in rows if (r[1].correct(match), r[2].correct(match)) == kind], _EXAMPLES
            )
        ]
        for name, kind in kinds.items()
    }


def changed_passages(runner: Runner, passages: Sequence[Passage], moved: Drift) -> list[dict[str, Any]]:
    pairs = sorted(zip(passages, moved.by_token, strict=True), key=lambda pair: -float(pair[1].mean()))
    return [
        {
            "opening": runner.encoder.decode(passage.tokens[: passage.start])[-_SHOWN_CHARACTERS:],
            "tokens": [runner.encoder.pieces[token] for token in passage.tokens[passage.start :]],
            "token_kl": [round(value, 5) for value in values.clamp_min(0).tolist()],
            "kl": float(values.mean()),
        }
        for passage, values in pairs[:_PASSAGES]
    ]


def leading_gains(
    runner: Runner, train: Sequence[Example], scores: Scores, gains: dict[str, float]
) -> list[dict[str, Any]]:
    effects = {
        name: (gain - 1) * float(scores.contribution[runner.shape.position(name) - scores.offset])
        for name, gain in gains.items()
    }
    names = sorted(effects, key=lambda name: -abs(effects[name]))[:_LEADING_GAINS]
    promotes = promoted_tokens(runner, train, names)
    return [
        {"name": name, "gain": gains[name], "effect": effects[name], "promotes": promotes[name]}
        for name in names
    ]


def kept_figures(brief: Brief, rows: Sequence[Example], gains: dict[str, float]) -> dict[str, Any] | None:
    if not brief.guard.keep:
        return None
    held_out = brief.guard.kept("verdict")
    moved = drift(brief.runner, held_out or brief.guard.keep, brief.runner.steer(gains))
    figures: dict[str, Any] = {"kl": moved.kl, "held_out": bool(held_out), "rows": len(rows)}
    for name, own in (("before", {}), ("after", gains)) if rows else ():
        outcomes = score_gains(brief.runner, rows, own, "Scoring the kept rows")
        figures[name] = sum(outcome.correct(brief.match) for outcome in outcomes) / len(rows)
    return figures


def summary(result: Repair) -> str:
    assert result.after
    return (
        f"Accuracy on {result.before.rows:,} {result.split} rows went from {result.before.accuracy:.1%} "
        f"to {result.after.accuracy:.1%}, by {result.before.match}, at a KL of {result.kl:.2g}."
    )


def cautions(result: Repair, before: Sequence[Outcome], after: Sequence[Outcome]) -> list[str]:
    said = []
    if result.split != "test":
        said.append(
            f"The task has no test rows, so these are {result.split} figures. "
            "Those rows helped to make the patch, and flatter it."
        )
    respelled = sum(
        old.by_text and not old.by_tokens and new.by_tokens for old, new in zip(before, after, strict=True)
    )
    if respelled and result.before.match == "tokens":
        said.append(
            f"{respelled} of the {result.fixed} fixed rows are only respellings: "
            "the base model already wrote the right text, in other tokens."
        )
    said += _losses(result)
    extra = result.over_production
    if extra and extra["after"] > 1.5 * extra["before"] and extra["after"] - extra["before"] > 0.01:
        said.append(
            f"The answers' tokens became likelier where they are not due, from {extra['before']:.1%} to "
            f"{extra['after']:.1%}. Add `distractors`, or rows where something else is due."
        )
    if result.generation and result.generation["degraded"]:
        said.append("Free generation repeats more or stops less with the patch. Lower --max-kl, and compare.")
    if result.kept and result.kept.get("after", 1) < result.kept.get("before", 0):
        said.append("The patch breaks some of the rows given with --keep.")
    if result.kept and result.kept["kl"] > result.options["max_kl"]:
        said.append(f"On the kept text alone, the KL is {result.kept['kl']:.2g}, which is over the budget.")
    return said


def _losses(result: Repair) -> list[str]:
    """The verdict rests on dev rows, so the test rows may yet disagree with it."""
    before, after = result.before, result.after
    assert after
    if after.accuracy <= before.accuracy < 1 or after.accuracy < before.accuracy:
        return [
            f"The {result.split} rows do not bear this out: {result.fixed} fixed, {result.broken} broken."
        ]
    return [
        f"The group {name} got worse: from {share:.0%} to {after.groups[name]:.0%}."
        for name, share in before.groups.items()
        if after.group_intervals[name][1] < share - 0.05
    ]


def advice(reason: str | None, settings: dict[str, Any], before: Sequence[Outcome]) -> list[str]:
    tips = {
        "nothing_to_repair": ["Add rows that the model gets wrong; `rasteer harvest` can find them."],
        "over_budget": ["Raise --max-kl, and look at the side effects with `rasteer check`."],
        "chance": [
            "Add more rows, above all ones that the model gets wrong.",
            "Check that the answers are right.",
        ],
        "no_mechanism": [
            "Check that the answers are right, and follow from the prompts.",
            "Try a prompt with worked examples, or a larger model.",
            "Gains only reweigh what a model can already do. To teach it something new, fine-tune it.",
        ],
    }.get(reason or "", [])
    if reason == "nothing_to_repair" and settings["match"] == "text" and not all(o.by_tokens for o in before):
        tips.append(
            "Some rows are right in other tokens than the tokenizer's own; --match tokens counts those."
        )
    if reason not in (None, "nothing_to_repair") and settings["method"] == "rank":
        tips.insert(0, "Try --method fit, which fixes more, and does less harm.")
    return tips
