"""What a repair's figures mean, in sentences."""

from typing import Any

from rasteer.commands.repair.records import PatchSize
from rasteer.commands.repair.result import Repair
from rasteer.config.selection import SELECTION
from rasteer.measure.records import Evidence, Facts, FreeGeneration, Kept, OverProduction, SuiteScore
from rasteer.measure.traffic.records import Standing
from rasteer.report.words import count, file_size, kl_in_words, percent, small
from rasteer.selection.verdict import USUAL_LIMIT, has_unjudged, sentences

_REASONS = {
    "nothing_to_repair": "Nothing to repair",
    "over_budget": "No repair within the KL budget",
    "no_mechanism": "No repair: nothing was learnt that holds on new rows",
    "method_limit": "No repair by this method",
    "sacrifices_group": "No repair: the patch would sacrifice a group",
    "chance": "No repair: the improvement could be chance",
    "breaks_rows": "No repair: the patch would break rows that were right",
    "test_rows": "No repair: the test rows get worse",
    "erases_earlier": "No repair: the patch would undo an earlier one",
    "traffic": "No repair: the patch would change too many of the traffic's replies",
    "collapse": "No repair: the replies would pass the rule, and stop answering",
    "facts": "No repair: the model would forget plain facts",
}
_HEADLINES = {
    "yes": "Repaired",
    "review": "Repaired, but review before shipping",
    "no": "Do not ship: the judged replies show harm",
}
RECOMMENDATIONS = {
    "yes": "Yes. New prompts get fixed, and few that worked can have broken.",
    "review": "Review first, for the reasons listed.",
    "no": "No.",
}


def headline(result: Repair) -> str:
    if result.repaired:
        return _HEADLINES[result.ship]
    return _REASONS.get(result.reason or "", "No repair")


def to_review(result: Repair) -> list[str]:
    """Without a patch, the reasons for `no` are the result's message and advice already."""
    return [sentences(reason) for reason in result.reasons if result.repaired or reason["ship"] == "review"]


def patch_size(size: PatchSize) -> str:
    numbers = {"head": size["heads"], "neuron": size["neurons"]}
    parts = [count(number, kind) for kind, number in numbers.items() if number]
    if projections := size.get("projections"):
        parts.append(f"an update of {count(projections, 'projection')} at rank {size['rank']} or less")
    return f"{' and '.join(parts)}, in {file_size(size['bytes'])}"


def side_effects(result: Repair) -> str:
    """One sentence on all the measures together."""
    for harm in ("severe", "marked"):
        if findings := [reason["finding"] for reason in result.reasons if reason["harm"] == harm]:
            return f"{harm.capitalize()}. {findings[0]}"
    if any(reason["harm"] == "unknown" for reason in result.reasons):
        is_waiting = has_unjudged(result.standing)
        until = "until its changes are judged" if is_waiting else "which too few prompts show"
        return f"Unknown on the model's own job, {until}. None was found on other text."
    # A raised --max-changed allows harm, and does not lessen it.
    measured, standing = result.measurements, result.standing
    broken, rows = (standing["most_broken"], standing["rows"]) if standing else measured.tried_again
    if broken > USUAL_LIMIT * rows or (standing and standing["bound"] > USUAL_LIMIT and broken):
        return (
            f"Marked, though --max-changed allows it: up to {broken} of {rows} held-out replies are broken."
        )
    if broken:
        return f"Slight: up to {broken} of {rows} held-out replies are broken."
    degree = "Negligible" if (result.kl or 0) <= SELECTION.negligible_kl else "Slight"
    return f"{degree}, by the worst of the measures."


def judged(standing: Standing) -> str:
    changed = f"{standing['changed']:,} changed"
    who = (
        f"{standing['judged']:,} of {changed}, by {' and '.join(standing['judges'])}"
        if standing["judges"]
        else f"None of {changed}"
    )
    rows, bound = count(standing["rows"], "held-out prompt"), percent(standing["bound"])
    return f"{who}. By {rows}, at most {bound} of replies are broken, with 95% confidence."


def evidence(verdict: Evidence) -> str:
    basis = verdict["basis"]
    if basis == "train":
        return f"None for new rows: the patch was trained once, on {count(verdict['rows'], 'distinct row')}."
    where = "Cross-validated on {}" if basis == "cross-validation" else "On {}"
    rows = count(verdict["rows"], "row" if basis == "cross-validation" else f"{basis} row")
    p_value = "p < 0.0001" if verdict["p_value"] < 1e-4 else f"p = {small(verdict['p_value'])}"
    return (
        f"{where.format(rows)}: {verdict['fixed']:,} of {count(verdict['errors'], 'error')} fixed and "
        f"{verdict['broken']:,} broken; {p_value}, allowing for {count(verdict['candidates'], 'candidate')}."
    )


def kl(result: Repair) -> str:
    assert result.kl is not None
    budget = result.options["max_kl"]
    return f"{small(result.kl)} nats per token, of a budget of {budget:g}. {kl_in_words(result.kl)}"


def over_production(figures: OverProduction) -> str:
    before, after = percent(figures["before"], 2), percent(figures["after"], 2)
    return f"{before} → {after}: the chance of an answer's token where none is due."


def side_checks(result: Repair) -> list[tuple[str, str]]:
    """Free generation, what `--keep` protected, and the test of the verdict."""
    checks = []
    if result.generation:
        checks.append(("Free text", _free_text(result.generation)))
    if turns := result.follow_ups:
        working = f"{turns['rows'] - turns['broken']} of {turns['rows']}"
        checks.append(("Follow-ups", f"{working} turns after the patched model's question still work."))
    if result.facts and result.facts["known"]:
        checks.append(("Facts", short_facts(result.facts)))
    if result.kept:
        checks.append(("Kept", _kept(result.kept)))
    checks += [("Earlier", suite_score(suite)) for suite in result.earlier]
    if result.standing and result.repaired:
        checks.append(("Judged", judged(result.standing)))
    if result.verdict and not (result.standing and result.verdict["basis"] == "train"):
        checks.append(("Evidence", evidence(result.verdict)))
    return checks


def short_facts(facts: Facts) -> str:
    close_calls = f"; {count(facts['close_calls'], 'close call')} flipped" if facts["close_calls"] else ""
    return f"{len(facts['lost'])} lost of the {facts['known']} that the model was sure of{close_calls}."


def suite_score(suite: SuiteScore) -> str:
    change = f"{percent(suite['before'])} → {percent(suite['after'])}"
    return f"{suite['task']}: {change} of {count(suite['rows'], 'row')} that its repair got right."


def _free_text(figures: FreeGeneration) -> str:
    sides = figures["before"], figures["after"]
    repetition = " → ".join(percent(side["repetition"], 0) for side in sides)
    stopped = " → ".join(percent(side["stopped"], 0) for side in sides)
    return (
        f"{'Worse on' if figures['degraded'] else 'On'} {count(figures['prompts'], 'prompt')}: "
        f"repetition {repetition}; stops within {figures['tokens']} tokens {stopped}."
    )


def _kept(kept: Kept) -> str:
    text = "kept text that was held out" if kept["held_out"] else "the kept text, which was also fitted on"
    said = f"KL {small(kept['kl'])} on {text}."
    if kept["rows"]:
        said += f" Accuracy on {count(kept['rows'], 'kept row')}: "
        said += f"{percent(kept['before'])} → {percent(kept['after'])}."
    return said


def is_cross_validated(result: Repair) -> bool:
    """Then the candidates were scored on the rows that they were made from."""
    has_dev = result.diagnosis.task["rows"]["dev"] > 0
    return not has_dev or bool(result.verdict and result.verdict["basis"] != "dev")


def candidate_rows(result: Repair) -> str:
    return "fitted rows" if is_cross_validated(result) else "dev rows"


def annotated_candidates(result: Repair) -> list[dict[str, Any]]:
    """Each candidate, with `subset`: whether it dropped out before it had met every row."""
    every_row = max((candidate["rows"] for candidate in result.candidates), default=0)
    if not is_cross_validated(result):
        every_row = max(every_row, result.diagnosis.task["rows"]["dev"])
    return [candidate | {"subset": 0 < candidate["rows"] < every_row} for candidate in result.candidates]
