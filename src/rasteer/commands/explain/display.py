"""Displaying the explanation of one prompt."""

from dataclasses import dataclass

from rich.console import RenderableType
from rich.text import Text

from rasteer.commands.diagnose.waterfall import Step, extent, of_causes, of_pushes
from rasteer.commands.explain.result import Explanation
from rasteer.diagnosis.records import ModelExplanation
from rasteer.report.printing import QUIET, RIGHT, WRONG, facts, section, stacked, table, tokens
from rasteer.report.safety import literal, visible
from rasteer.report.words import signed

_EACH_SIDE = 100
_BAR = 28
_PROMPT_END = 400
_STYLES = {"right": RIGHT, "wrong": WRONG, "rest": QUIET, "total": "bold"}
_TOKENS_SHOWN = 400
_NAMED = 4
# In the terminal, a token is coloured from this share of the strongest effect.
_MARKED = 0.2
KEY = (
    "All figures are in logits of the right token less the wrong one. An effect is that difference, less the "
    "same with the component silenced or the token removed; a negative one helps the wrong token. A push "
    "counts the direct path alone, and the pushes add up to the total. L9H10 is head 10 of layer 9, and "
    "L9N10 is a neuron. The remainder is the embedding, the biases and whatever else is no head or neuron."
)


@dataclass(frozen=True)
class Token:
    """`strength` is the size of its effect, as a share of the largest."""

    text: str
    effect: float
    strength: float


@dataclass(frozen=True)
class Side:
    """The base model, or the patched one."""

    title: str
    explained: ModelExplanation
    steps: list[Step]
    causes: list[Step]

    @property
    def tokens(self) -> list[Token]:
        listed = self.explained["tokens"]
        largest = max((abs(token["effect"]) for token in listed), default=0) or 1
        return [Token(token["text"], token["effect"], abs(token["effect"]) / largest) for token in listed]

    @property
    def worst_tokens(self) -> str:
        alone = [token for token in self.explained["tokens"] if token["span"] == 1]
        worst = _worst([(visible(token["text"]), token["effect"]) for token in alone])
        return f"Most for the wrong token: {worst}." if worst else "No one token helps the wrong one."

    @property
    def worst_heads(self) -> str:
        worst = _worst([(cause["name"], cause["effect"]) for cause in self.explained["head_causes"]])
        return f"The worst heads: {worst}." if worst else "No head helps the wrong token."

    @property
    def verdict(self) -> str:
        if self.explained["respelled"]:
            return "the right text in other tokens: a respelling, not a real failure"
        ending = "; it ends there" if self.explained["ended"] else ""
        return ("right" if self.explained["correct"] else "wrong") + ending

    @property
    def outcome(self) -> str:
        lead = self.explained["logit_difference"]
        return f"the right token {'wins' if lead > 0 else 'loses'} by {abs(lead):.2f} logits"


def _worst(effects: list[tuple[str, float]]) -> str:
    harmful = sorted((pair for pair in effects if pair[1] < 0), key=lambda pair: pair[1])
    return ", ".join(f"{name} ({signed(effect)})" for name, effect in harmful[:_NAMED])


def sides(result: Explanation, each_side: int = _EACH_SIDE) -> list[Side]:
    models = ("Base model", result.before), ("With the patch", result.after)
    return [
        Side(title, explained, of_pushes(explained, each_side), of_causes(explained, each_side))
        for title, explained in models
        if explained
    ]


def view(result: Explanation) -> RenderableType:
    both = sides(result)
    scale, cause_scale = scales(both)
    prompt = result.prompt if len(result.prompt) <= _PROMPT_END else "…" + result.prompt[-_PROMPT_END:]
    right, wrong = (visible(result.right_token), RIGHT), (visible(result.wrong_token), WRONG)
    contest = Text.assemble(right, " (right) against ", wrong, " (wrong)")
    contest.append(f", after {visible(result.prefix)}" if result.prefix else "")
    given = [("Model", result.model), ("Prompt", visible(prompt)), ("Answer", visible(result.answer))]
    return stacked(
        facts([*given, ("Tokens", contest)]),
        *(_side(side, scale, cause_scale) for side in both),
        literal(KEY, QUIET),
    )


def scales(both: list[Side]) -> list[tuple[float, float]]:
    """Of the pushes and of the causes. The two models share them, so that their bars compare."""
    pushes = extent(step for side in both for step in side.steps)
    return [pushes, extent(step for side in both for step in side.causes)]


def _side(side: Side, scale: tuple[float, float], cause_scale: tuple[float, float]) -> RenderableType:
    is_right = side.explained["correct"] or side.explained["respelled"]
    verdict = f"  ({side.verdict})", RIGHT if is_right else WRONG
    says = Text.assemble("It writes ", (visible(side.explained["says"]), "bold"), verdict)
    poles = "← wrong".ljust(_BAR - 7) + "right →"
    causes = table(
        ["Component", "effect", poles],
        [_cells(step.name.ljust(13), step, cause_scale) for step in side.causes],
    )
    pushes = [[*_cells(step.label, step, scale), tokens(step.promotes, 22)] for step in side.steps]
    return stacked(
        section(f"{side.title}: {side.outcome}", says),
        section("Causes, measured by silencing each component", causes, side.worst_heads),
        section(
            "The prompt's tokens, measured by removing each", _highlighted(side.tokens), side.worst_tokens
        ),
        section(
            "Direct pushes, read through the lens", table(["Part", "push", poles, "promotes"], pushes, (0, 3))
        ),
    )


def _cells(label: str, step: Step, scale: tuple[float, float]) -> list[Text]:
    return [Text(label, _STYLES[step.role]), Text(signed(step.value), _STYLES[step.role]), _bar(step, scale)]


def _highlighted(listed: list[Token]) -> Text:
    text = Text("…" if len(listed) > _TOKENS_SHOWN else "", overflow="fold")
    for token in listed[-_TOKENS_SHOWN:]:
        colour = RIGHT if token.effect > 0 else WRONG
        text.append(visible(token.text), f"reverse {colour}" if token.strength >= _MARKED else "")
    return text


def _bar(step: Step, scale: tuple[float, float]) -> Text:
    def cell(value: float) -> int:
        return round((value - scale[0]) / (scale[1] - scale[0]) * (_BAR - 1))

    low, high = sorted((cell(step.start), cell(step.end)))
    # A push too small for a whole cell still gets a sliver.
    marks = dict.fromkeys(range(low, high), "█") or {low: "▏"}
    bar = Text(justify="left")
    for at in range(_BAR):
        blank = "┆" if at == cell(0) else " "
        bar.append(marks.get(at, blank), _STYLES[step.role] if at in marks else QUIET)
    return bar
