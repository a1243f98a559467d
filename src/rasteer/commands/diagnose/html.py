"""A diagnosis as HTML."""

from typing import Any

from rasteer.commands.diagnose import failures, findings, interference, waterfall
from rasteer.commands.diagnose.charts import charts
from rasteer.commands.diagnose.next_steps import after_diagnosis, again, is_from_python
from rasteer.commands.diagnose.result import Diagnosis
from rasteer.report.pages import render

_MOST_RANKED = 100


def fragment(result: Diagnosis) -> str:
    commands = [again(result.command), *after_diagnosis(result)]
    overview = result.failures and failures.Overview(result.failures)
    return render("diagnosis.html", commands=commands, failures=overview, **why_values(result))


def why_values(diagnosis: Diagnosis) -> dict[str, Any]:
    return {
        "diagnosis": diagnosis,
        "from_python": is_from_python(diagnosis),
        "interference": interference.view(diagnosis),
        "why_charts": charts(diagnosis),
        "listed": diagnosis.rerank(top=min(diagnosis.top or _MOST_RANKED, _MOST_RANKED)),
        "diagnosis_findings": findings,
        "waterfall": waterfall,
    }
