"""For each reply that fails its rule, a reply to learn in its place."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rasteer.harvesting.edits import Editor, content_words, is_pleasantry
from rasteer.measure.accuracy import Outcome
from rasteer.measure.examples import Example, encode_rows, reply_context
from rasteer.model.chat.encoding import Encoder
from rasteer.model.execution.generation import generate_tokens
from rasteer.model.execution.runner import Runner
from rasteer.scoring.by_rule import ByRule
from rasteer.scoring.content import content_kept, words_of
from rasteer.tasks.rules.custom import Mender, question_of

_TEMPERATURE = 0.8


def edited_targets(
    examples: Sequence[Example], outcomes: Sequence[Outcome], mend: Mender | None = None
) -> Iterator[str | None]:
    """The least change to each failing reply that passes. None where the reply passes, or no edit does.

    They come one at a time, since each edit runs the rule many times and a caller may stop early.
    """
    editor = _editor(outcomes, mend)
    for example, outcome in zip(examples, outcomes, strict=True):
        yield None if outcome.by_text else _edited(editor, rule_scorer(example), outcome.said, outcome.ended)


def sampled_targets(
    runner: Runner, examples: Sequence[Example], outcomes: Sequence[Outcome], samples: int = 4, seed: int = 0
) -> list[str | None]:
    """For rows that no edit solves: a passing sample that still answers, from the model as now steered.

    A sample that fails is edited too. The rows that one round of samples solves are left out of the next.
    """
    targets: list[str | None] = [None] * len(examples)
    editor = _editor(outcomes, None)
    for turn in range(samples):
        unsolved = [index for index, target in enumerate(targets) if not (target or outcomes[index].by_text)]
        if not unsolved:
            break
        contexts = [reply_context(runner.encoder, examples[index].row) for index in unsolved]
        room = max(rule_scorer(examples[index]).max_new_tokens for index in unsolved)
        seeds = [(seed * samples + turn, index) for index in unsolved]
        written = generate_tokens(
            runner, contexts, room, temperature=_TEMPERATURE, seed=seeds, label="Sampling"
        )
        for index, context, sample in zip(unsolved, contexts, written, strict=True):
            scorer, text = rule_scorer(examples[index]), runner.encoder.continuation(context, sample.tokens)
            passing: str | None = scorer.clipped(text)
            if not scorer.judge(text, sample.ended):
                passing = _edited(editor, scorer, text, sample.ended)
            if passing and still_answers(question_of(scorer.row), outcomes[index].said, passing):
                targets[index] = passing
    return targets


def still_answers(question: str, old: str, new: str) -> bool:
    """Whether a sample is no stock phrase or echo, and is at least half in words of the old exchange."""
    if is_pleasantry(new) or words_of(new) == words_of(question):
        return False
    return content_kept(f"{question} {old}", " ".join(content_words(new)) or new) >= 0.5


def rule_scorer(example: Example) -> ByRule:
    assert isinstance(example.scorer, ByRule), "Only a row with a rule has targets."
    return example.scorer


def with_answer(encoder: Encoder, example: Example, answer: str) -> Example:
    """The row with tokens to train on. Its rule still judges it."""
    scorer, row = rule_scorer(example), replace(example.row, answer=answer, rules=())
    return encode_rows(encoder, [row], rule=scorer.rule, max_new_tokens=scorer.max_new_tokens)[0]


def _editor(outcomes: Sequence[Outcome], mend: Mender | None) -> Editor:
    return Editor([outcome.said for outcome in outcomes if outcome.by_text], mend)


def _edited(editor: Editor, scorer: ByRule, reply: str, ended: bool) -> str | None:
    clipped = scorer.clipped(reply)
    return editor.least_change(scorer.row, scorer.rule, scorer.passes, clipped, ended or clipped != reply)
