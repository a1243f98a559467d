"""A passing output for a harvest, as close to the failing one as can be found: by an edit, or a sample."""

from collections.abc import Sequence

from rasteer.harvesting.edits import Editor
from rasteer.harvesting.targets import still_answers
from rasteer.harvesting.writing import Case, Output, Start, Writer
from rasteer.tasks import Rule
from rasteer.tasks.rules.custom import question_of
from rasteer.tasks.rules.prose import Check

# A cut-off output may stop inside a phrase that no mend can finish, as in `, "name":`.
_PHRASE_TOKENS = 5
_DANGLING = ", \t\r\n:;"
# How far into the rest of the failing output each sample begins. The mistake may be the very first token.
_DEPTHS = (0.0, 0.5, 0.0, 0.75, 0.0, 0.25)


def mend(writer: Writer, editor: Editor, case: Case) -> Output | None:
    """By the user's function, or else by a rule for code, or else by the least edit."""
    rule, row, failed = case.rule, case.start.row, case.output
    opening = case.prompt.opening

    def passes(text: str) -> bool:
        return rule.passes(opening, rule.clip(opening, text))

    target = editor.by_user(row, passes, failed.text)
    if target is None and knows_code(rule):
        text = rule.mend(opening, failed.text)
        text = _finished_start(rule, case) if text is None else text
        if text and passes(text):
            return Output(text, _ending(writer, case, text), True)
        if opening:  # The edits are for prose and whole values, not for the rest of a statement.
            return None
    target = target or editor.edited(row, rule, passes, failed.text, not failed.cut_off)
    if target is None:
        return None
    ending = _ending(writer, case, target) or (writer.end_of(case.prompt) if failed.cut_off else "")
    return Output(target, ending, True)


def knows_code(rule: Rule) -> bool:
    return rule.can_mend and not any(isinstance(part, Check) for part in rule.parts)


def only_unfinished(case: Case, mended: Output) -> bool:
    """Whether the output was right as far as it went. Closing it there would teach the model to break off."""
    rule, failed = case.rule, case.output
    if not (failed.cut_off and knows_code(rule)):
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
    opening, rule = case.prompt.opening, case.rule
    going_on = f"{text}\nx"
    ends_line = not case.output.text.startswith(text + "\n") and rule.clip(opening, going_on) != going_on
    return "\n" if ends_line else writer.end_of(case.prompt)


def sample(writer: Writer, cases: Sequence[Case], samples: int, temperature: float) -> list[Output | None]:
    """For each case, the passing sample that parts from its output latest: the nearest to the mistake."""
    best: list[Output | None] = [None] * len(cases)
    for turn in range(samples):
        depth = _DEPTHS[turn % len(_DEPTHS)]
        starts = {i: start for i, case in enumerate(cases) if (start := _later_start(case, best[i], depth))}
        label = f"Sampling, round {turn + 1} of {samples}"
        outputs = writer.write(list(starts.values()), label, temperature, turn)
        for index, output in zip(starts, outputs, strict=True):
            if output.passes and _is_useful(cases[index], output):
                best[index] = output
    return best


def _is_useful(case: Case, sampled: Output) -> bool:
    """A raw prompt asks nothing, so any continuation of it will do."""
    if case.output.spelled.startswith(sampled.spelled):
        return False
    return not case.prompt.messages or still_answers(
        question_of(case.start.row), case.output.text, sampled.text
    )


def _later_start(case: Case, best: Output | None, depth: float) -> Start | None:
    """A start past the place where `best` parts, so that any passing sample from it is an improvement."""
    reached = case.parting(best) if best else -1
    borders = [place for place in case.borders if reached < place < max(len(case.output.spelled), 1)]
    return case.start_at(borders[int(depth * len(borders))]) if borders else None
