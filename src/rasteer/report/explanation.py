"""Displaying the explanation of one prompt."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType
from rich.text import Text

from rasteer.report.printing import QUIET, RIGHT, WRONG, facts, section, stacked, table, tokens
from rasteer.report.safety import literal, visible
from rasteer.report.waterfall import Step, extent, of_account
from rasteer.report.words import signed
from rasteer.results.explanation import Explanation

if TYPE_CHECKING:
    from rasteer.report.chart import Chart

_EACH_SIDE = 100
_BAR = 28
_PROMPT_END = 400
_STYLES = {"right": RIGHT, "wrong": WRONG, "rest": QUIET, "total": "bold"}
KEY = (
    "Each push is a direct effect on the logit of the right token less that of the wrong one, and they add "
    "up to the total. L9H10 is head 10 of layer 9, and L9N10 is a neuron. The remainder is the embedding, "
    "the biases and whatever else is no head or neuron."
)


@dataclass(frozen=True)
class Side:
    """The base model, or the patched one."""

    name: str
    title: str
    account: dict[str, Any]
    steps: list[Step]

    @property
    def verdict(self) -> str:
        if self.account["respelled"]:
            return "the right text in other tokens: a respelling, not a real failure"
        return "right" if self.account["correct"] else "wrong"

    @property
    def outcome(self) -> str:
        lead = self.account["logit_difference"]
        return f"the right token {'wins' if lead > 0 else 'loses'} by {abs(lead):.2f} logits"


def sides(result: Explanation, each_side: int = _EACH_SIDE) -> list[Side]:
    accounts = ("before", "Base model", result.before), ("after", "With the patch", result.after)
    return [Side(name, title, own, of_account(own, each_side)) for name, title, own in accounts if own]


def terminal(result: Explanation) -> RenderableType:
    both = sides(result)
    scale = extent(step for side in both for step in side.steps)
    prompt = result.prompt if len(result.prompt) <= _PROMPT_END else "…" + result.prompt[-_PROMPT_END:]
    contest = Text.assemble(
        (visible(result.right_token), RIGHT),
        " (right) against ",
        (visible(result.wrong_token), WRONG),
        " (wrong)",
    )
    contest.append(f", after {visible(result.prefix)}" if result.prefix else "")
    given = [("Model", result.model), ("Prompt", visible(prompt)), ("Answer", visible(result.answer))]
    return stacked(
        facts([*given, ("Tokens", contest)]), *(_account(side, scale) for side in both), literal(KEY, QUIET)
    )


def _account(side: Side, scale: tuple[float, float]) -> RenderableType:
    is_right = side.account["correct"] or side.account["respelled"]
    says = Text.assemble(
        "It writes ",
        (visible(side.account["says"]), "bold"),
        (f"  ({side.verdict})", RIGHT if is_right else WRONG),
    )
    rows = [
        [
            Text(step.name + (f" ×{step.gain:.2f}" if step.gain != 1 else ""), _STYLES[step.role]),
            Text(signed(step.value), _STYLES[step.role]),
            _bar(step, scale),
            tokens(step.promotes, 22),
        ]
        for step in side.steps
    ]
    headers = ["Part", "push", "← wrong".ljust(_BAR - 7) + "right →", "promotes"]
    return section(f"{side.title}: {side.outcome}", says, table(headers, rows, left=(0, 3)))


def _bar(step: Step, scale: tuple[float, float]) -> Text:
    def cell(value: float) -> int:
        return round((value - scale[0]) / (scale[1] - scale[0]) * (_BAR - 1))

    low, high = sorted((cell(step.start), cell(step.end)))
    # A push too small for a whole cell still gets a sliver.
    marks = dict.fromkeys(range(low, high), "█") or {low: "▏"}
    bar = Text(justify="left")
    for at in range(_BAR):
        bar.append(
            *((marks[at], _STYLES[step.role]) if at in marks else ("┆" if at == cell(0) else " ", QUIET))
        )
    return bar


def charts(result: Explanation) -> "dict[str, Chart]":
    from rasteer.report.plots.waterfall import explanation

    return {"waterfall": explanation(result, {side.title: side.steps for side in sides(result, 20)})}


def fragment(result: Explanation) -> str:
    from rasteer.report.markup import render

    both = sides(result)
    scale = extent(step for side in both for step in side.steps)
    return render("explanation.html", result=result, sides=both, scale=scale, key=KEY)
