"""Results as HTML: filling the templates, and what each kind of result gives its own."""

from collections.abc import Callable
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from rasteer._version import __version__
from rasteer.model.anatomy.shape import parse_name
from rasteer.report import comparison, explanation
from rasteer.report.evaluation import interval
from rasteer.report.plots import CHARTS, accuracy, components, gains
from rasteer.report.sections import diagnosis_findings, failures, findings, next_steps, replies, waterfall
from rasteer.report.sections.head_maps import head_maps
from rasteer.report.style.safety import WHITESPACE_MARKS, printable, shortened, visible
from rasteer.report.style.words import count, decimal, file_size, kl_in_words, percent, signed, small
from rasteer.results.comparison import Comparison
from rasteer.results.diagnosis import Diagnosis
from rasteer.results.evaluation import Evaluation
from rasteer.results.explanation import Explanation
from rasteer.results.repair import Repair

# The limits keep a page under 3 MB. The files beside it hold everything.
_MOST_GROUPS = 100
_MOST_GAINS = 2048
_MOST_RANKED = 100
_SPACE_CLASSES = {" ": "space", "\n": "newline", "\t": "tab"}


def spelled(text: str) -> Markup:
    """Whitespace is marked by the style sheet, so that copying the text gives the text."""
    return Markup().join(
        Markup('<i class="{}">{}</i>').format(_SPACE_CLASSES[c], c) if c in WHITESPACE_MARKS else visible(c)
        for c in text
    )


def _shown(value: Any) -> Any:
    return printable(value, keep="\n") if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("rasteer.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    formats = (percent, signed, decimal, small, file_size, kl_in_words)
    environment.filters |= {function.__name__: function for function in (*formats, spelled)}
    environment.filters |= {"counted": count, "svg": lambda chart: Markup(chart.svg())}
    environment.globals["version"] = __version__
    return environment


def render(template: str, **values: Any) -> str:
    """Fill a file of templates/. Every value is escaped; `chart | svg` and `text | spelled` give markup."""
    return _environment().get_template(template).render(values)


def _repair(result: Repair) -> str:
    return render(
        "repair.html",
        result=result,
        groups=findings.shown_groups(result.before, _MOST_GROUPS),
        gain_charts=gains.by_layer(result),
        gains=_gain_rows(result),
        trade_charts=accuracy.trades(result),
        candidates=findings.annotated_candidates(result),
        candidate_rows=findings.candidate_rows(result),
        commands=[next_steps.again(result), *next_steps.after_repair(result)],
        findings=findings,
        summary=_first_screen(result),
        replies=replies.of_repair(result),
        failures=result.failures_before and failures.Overview(result.failures_before, result.failures_after),
        patch_parts=result.parts,
        patch_finding=result.parts and diagnosis_findings.carrying_parts(result.parts),
        **_why(result.diagnosis),
    )


def _diagnosis(result: Diagnosis) -> str:
    commands = [next_steps.again(result), *next_steps.after_diagnosis(result)]
    overview = result.failures and failures.Overview(result.failures)
    return render("diagnosis.html", commands=commands, failures=overview, **_why(result))


def _explanation(result: Explanation) -> str:
    sides = explanation.sides(result)
    scale, cause_scale = explanation.scales(sides)
    scales = {"scale": scale, "cause_scale": cause_scale}
    return render("explanation.html", result=result, sides=sides, key=explanation.KEY, **scales)


def _comparison(result: Comparison) -> str:
    charts = CHARTS[result.kind](result)
    return render("comparison.html", result=result, charts=charts, **comparison.page_values(result))


FRAGMENTS: dict[str, Callable[[Any], str]] = {
    "repair": _repair,
    "diagnosis": _diagnosis,
    "explanation": _explanation,
    "comparison": _comparison,
}


def _why(diagnosis: Diagnosis) -> dict[str, Any]:
    known = {"diagnosis": diagnosis, "from_python": next_steps.is_from_python(diagnosis)}
    if not diagnosis.has_components:
        return known
    listed = diagnosis.rerank(top=min(diagnosis.top or _MOST_RANKED, _MOST_RANKED))
    steps = waterfall.of_diagnosis(diagnosis)
    sound = diagnosis_findings.leading_sound(diagnosis)
    return known | {
        "diagnosis_findings": diagnosis_findings,
        "sound": {entry["name"]: diagnosis_findings.above_chance(entry) for entry in sound},
        "maps": head_maps(diagnosis),
        "overview": components.overview(diagnosis),
        "tug": steps,
        "tug_scale": waterfall.extent(steps),
        "ranked": {
            kind: [entry | {"mean_accuracy": diagnosis_findings.mean_accuracy(entry)} for entry in entries]
            for kind, entries in (("heads", listed.heads), ("neurons", listed.neurons))
            if entries
        },
    }


def _gain_rows(result: Repair) -> list[dict[str, Any]]:
    """The leading gains, and then the others from the largest change down."""
    if result.patch is None or not result.diagnosis.has_components:
        return []
    scores, all_gains = result.diagnosis.scores, result.patch.gains
    leading: dict[str, dict[str, Any]] = {entry["name"]: dict(entry) for entry in result.leading_gains}
    others = sorted((name for name in all_gains if name not in leading), key=lambda n: -abs(all_gains[n] - 1))
    rows = [*leading.values(), *({"name": name, "gain": all_gains[name]} for name in others)][:_MOST_GAINS]
    return [
        {
            "effect": None,
            "promotes": result.diagnosis.promotes.get(row["name"], []),
            "layer": parsed[1],
            "push": float(scores.contribution[scores.shape.position(row["name"]) - scores.offset]),
        }
        | row
        for row in rows
        if (parsed := parse_name(row["name"]))
    ]


def _first_screen(result: Repair) -> list[tuple[str, str]]:
    """All that someone needs to decide whether to ship."""
    ship = "Whether to ship", findings.RECOMMENDATIONS[result.ship]
    if not result.repaired:
        return [ship, ("The model now", _wrong(result))]
    return [
        ship,
        ("What was wrong", _wrong(result)),
        ("What is fixed", _fixed(result)),
        *([("Judged", findings.judged(result.standing))] if result.standing else []),
        ("What else changed", _changed(result)),
    ]


def _wrong(result: Repair) -> str:
    before, kinds = result.before, result.failures_before.kinds if result.failures_before else []
    wrong = round((1 - before.accuracy) * before.rows)
    said = f"The model got {wrong:,} of {count(before.rows, f'{result.split} row')} wrong.{_weakest(before)}"
    if kinds:
        said += f" The commonest kind of failure: {kinds[0].kind}."
    return said


def _fixed(result: Repair) -> str:
    assert result.after and result.size
    rows = "played no part in making it" if result.split == "test" else "helped to make it, and flatter it"
    outlook = f"On new rows like them, expect {interval(result.after)} to be right, by {result.after.match}."
    return (
        f"The patch fixes {result.fixed:,} of those rows and breaks {result.broken:,}; they {rows}. "
        f"{result.message if result.is_unproved else outlook}"
        f"{_weakest(result.after)} "
        f"The patch holds {findings.patch_size(result.size)}, and folds into the weights."
    )


def _changed(result: Repair) -> str:
    kl, budget = small(result.kl), result.options["max_kl"]
    said = f"Side effects: {findings.side_effects(result)} "
    said += f"The KL on other text is {kl}, of a budget of {budget:g}."
    if result.everyday:
        same = findings.same_replies(result)
        said += f" Of {len(result.everyday)} everyday questions, {same} get the very same reply."
    return said


def _weakest(evaluation: Evaluation) -> str:
    shares = evaluation.groups
    if min(shares.values()) == max(shares.values()):
        return ""
    name = min(shares, key=shares.__getitem__)
    return f" The weakest group is {shortened(name, 60)}, at {percent(shares[name], 0)}."
