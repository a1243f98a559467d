"""One function for each matplotlib figure, and the figures that each kind of result has."""

from collections.abc import Callable
from typing import Any

from rasteer.report.explanation import sides
from rasteer.report.plots import accuracy, components, gains, waterfall
from rasteer.report.plots.chart import Chart
from rasteer.results.diagnosis import Diagnosis
from rasteer.results.explanation import Explanation
from rasteer.results.repair import Repair


def _of_diagnosis(result: Diagnosis) -> dict[str, Chart]:
    optional = {"head_accuracy": components.head_accuracy(result), "tug_of_war": waterfall.tug_of_war(result)}
    return {name: chart for name, chart in optional.items() if chart} | components.overview(result)


def _of_repair(result: Repair) -> dict[str, Chart]:
    why = _of_diagnosis(result.diagnosis) if result.diagnosis.has_components else {}
    change = {"accuracy": accuracy.accuracy(result.before, result.after)}
    return change | why | gains.by_layer(result) | accuracy.trades(result)


def _of_explanation(result: Explanation) -> dict[str, Chart]:
    steps = {side.title: side.steps for side in sides(result, 20)}
    return {"waterfall": waterfall.explanation(result, steps)}


CHARTS: dict[str, Callable[[Any], dict[str, Chart]]] = {
    "repair": _of_repair,
    "diagnosis": _of_diagnosis,
    "explanation": _of_explanation,
    "evaluation": lambda result: {"accuracy": accuracy.accuracy(result)},
    "sweep": lambda result: {f"accuracy_by_{key}": accuracy.sweep_lines(result, key) for key in ("k", "kl")},
    "comparison": lambda result: {"comparison": accuracy.comparison(result)},
}
