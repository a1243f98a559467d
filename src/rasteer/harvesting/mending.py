"""A passing output from the rule itself."""

from rasteer.harvesting.writing import Case, Output, Writer
from rasteer.tasks import Rule

# A cut-off output may stop inside a phrase that no mend can finish, as in `, "name":`.
_PHRASE_TOKENS = 5
_DANGLING = ", \t\r\n:;"


def mend(writer: Writer, case: Case) -> Output | None:
    """The rule's mend of the output, or else of the longest start of it that the rule can finish."""
    rule, opening, failed = writer.rule, case.prompt.opening, case.output
    if type(rule).mend is Rule.mend:
        return None
    text = rule.mend(opening, failed.text)
    if text is None:
        text = _finished_start(rule, case)
    if not text or not rule.passes(opening, rule.clip(opening, text)):
        return None
    return Output(text, _ending(writer, case, text), True)


def only_unfinished(rule: Rule, case: Case, mended: Output) -> bool:
    """Whether the output was right as far as it went. Closing it there would teach the model to break off."""
    failed = case.output
    if not failed.cut_off:
        return False
    if rule.mend(case.prompt.opening, failed.text) is not None:
        return mended.text.startswith(failed.text.rstrip(_DANGLING))
    return len(failed.tokens) - case.borders[case.parting(mended)] <= _PHRASE_TOKENS


def _finished_start(rule: Rule, case: Case) -> str | None:
    for border in sorted(case.borders, reverse=True)[:-1]:
        start = case.output.text[:border]
        text = rule.mend(case.prompt.opening, start)
        if text is not None and text != start and text.startswith(start):
            return text
    return None


def _ending(writer: Writer, case: Case, text: str) -> str:
    """Where the mend only cuts the output short, the answer is to stop: by a newline, if that will do."""
    if not case.output.text.startswith(text):
        return case.output.end
    opening, rule = case.prompt.opening, writer.rule
    going_on = f"{text}\nx"
    ends_line = not case.output.text.startswith(text + "\n") and rule.clip(opening, going_on) != going_on
    return "\n" if ends_line else writer.end_of(case.prompt)
