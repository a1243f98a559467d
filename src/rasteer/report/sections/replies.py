"""Replies before and after a patch: on the traffic, and under a rule. For terminal and page alike."""

from dataclasses import dataclass, field

from rich.console import RenderableType

from rasteer.measure.records import Content
from rasteer.measure.traffic.records import WRITTEN, SystemChanges, TrafficChanges
from rasteer.report.style.printing import QUIET, section, table
from rasteer.report.style.safety import literal, shortened
from rasteer.report.style.words import count, percent
from rasteer.results.repair import Repair
from rasteer.scoring.content import share_missing


@dataclass(frozen=True)
class Replies:
    """Some sentences, and then rows of a prompt, the reply before, the reply after, and a remark."""

    title: str
    sentences: list[str]
    rows: list[tuple[str, str, str, str]] = field(default_factory=list)

    def __rich__(self) -> RenderableType:
        cells = [
            [*(literal(shortened(text, 160)) for text in texts), literal(remark, QUIET)]
            for *texts, remark in self.rows
        ]
        grid = table(("prompt", "before", "after", ""), cells, left=range(4)) if cells else None
        return section(self.title, *self.sentences, grid)


def of_repair(result: Repair) -> list[Replies]:
    views = [of_traffic(result.traffic)] if result.traffic else []
    return [*views, of_content(result.content)] if result.content else views


def of_traffic(traffic: TrafficChanges) -> Replies:
    is_logged = traffic["source"] != WRITTEN
    subject = "Traffic that was held out" if is_logged else f"With no --traffic, on {WRITTEN}"
    sentences = list(map(_system, traffic["systems"]))
    if any(one["before"].endswith("…") for one in traffic["examples"]):
        sentences.append(f"Replies are compared for their first {count(traffic['tokens'], 'token')}.")
    if ties := traffic.get("ties"):
        sentences.append(f"Another {ties:,} differ only where rounding breaks a tie, and count as unchanged.")
    if traffic["guard_rows"]:
        log_size = count(traffic["prompts"], "prompt")
        sentences.append(f"Of the log's {log_size}, another {traffic['guard_rows']:,} guarded the training.")
    rows = [(one["prompt"], one["before"], one["after"], "") for one in traffic["examples"]]
    title = f"{subject}: {traffic['changed']:,} of {traffic['rows']:,} replies change"
    return Replies(title, sentences, rows)


def _system(system: SystemChanges) -> str:
    low, high = (percent(bound) for bound in system["interval"])
    quoted = f'"{shortened(" ".join(system["system"].split()), 48)}"'
    name = "the task's system prompt" if system["in_task"] else quoted
    changed, rows = system["changed"], system["rows"]
    return f"Under {name}: {changed:,} of {rows:,}, or {percent(changed / rows)} (95%: {low} to {high})."


def _lost(before: str, after: str) -> str:
    return f"{percent(share_missing(before, after), 0)} lost"


def of_content(content: Content) -> Replies:
    sentences = [
        f"Of the {content['passed']:,} replies that passed before, {content['same']:,} are the very same. "
        f"Distinct replies: {percent(content['variety_before'], 0)} before, and "
        f"{percent(content['variety_after'], 0)} after."
    ]
    rows = [
        (one["prompt"], one["before"], one["after"], _lost(one["before"], one["after"]))
        for one in content["examples"]
    ]
    title = f"Content: {percent(content['kept'], 0)} of a new reply's words were in the old one"
    if "lost" in content:
        title += f", and {percent(content['lost'], 0)} of the old one's are lost"
    return Replies(title, sentences, rows)
