"""What a diagnosis means, in the sentences that the terminal and the page share."""

from typing import Any

from rasteer.report.words import count, percent, signed
from rasteer.results.diagnosis import Diagnosis


def mean_accuracy(entry: dict[str, Any]) -> float:
    return sum(entry["accuracy"].values()) / len(entry["accuracy"])


def soundness(diagnosis: Diagnosis) -> str:
    """How far the best heads and neurons get, each read by itself."""
    counts = {kind: own for kind, own in diagnosis.generality_counts.items() if sum(own)}
    groups, bar = len(diagnosis.scores.groups), percent(diagnosis.ranking.accuracy_threshold, 0)
    reach = max(level for own in counts.values() for level, number in enumerate(own) if number)
    if not reach:
        return f"No component prefers the right token to its rivals on {bar} of any group's rows."
    best = {kind: own[reach] for kind, own in counts.items() if own[reach]}
    who = " and ".join(count(number, kind[:-1]) for kind, number in best.items())
    verb = "prefers" if sum(best.values()) == 1 else "each prefer"
    where = "" if groups == 1 else f" in {'all' if reach == groups else f'{reach} of the'} {groups} groups"
    return f"{who} {verb} the right token to its rivals on at least {bar} of the rows{where}."


def tug_of_war(diagnosis: Diagnosis) -> str:
    tug = diagnosis.tug_of_war
    rows = count(int(tug["rows"]), "train row")
    if not tug["failing_rows"]:
        return f"The model fails none of the {rows}, so no component is faulty."
    gap = tug["logit_difference"]
    return (
        f"The model fails {tug['failing_rows']:,} of {rows}, by tokens. There, on average, components push "
        f"{signed(tug['for_right'])} logits for the right token and {signed(tug['for_wrong'])} against it, "
        f"and the rest of the model adds {signed(tug['remainder'])}. "
        f"So the right token {'loses' if gap <= 0 else 'leads'} by {abs(gap):.2f}."
    )


def skipped(diagnosis: Diagnosis) -> list[str]:
    return [f"Not scored, since it cannot be scaled: {part}." for part in diagnosis.model["skipped"]]
