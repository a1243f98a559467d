"""Under a rule: mend the replies that fail, learn from them, and answer again."""

from collections.abc import Callable, Sequence
from difflib import SequenceMatcher

from rasteer.config.methods import RoundsConfig
from rasteer.errors import log
from rasteer.harvesting.targets import edited_targets, sampled_targets, with_answer
from rasteer.measure.accuracy import Outcome, score
from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage, answer_passage, reply_passage
from rasteer.methods.adapt.correcting import Marked
from rasteer.methods.context import Context
from rasteer.model.execution.runner import Steer
from rasteer.progress import heading


class Rounds:
    """`steer` puts what has been learnt so far into the model."""

    def __init__(self, context: Context, train: Sequence[Example], config: RoundsConfig) -> None:
        self._context, self._config = context, config
        self.ruled = [example for example in train if example.has_rule]

    def passing(self) -> list[Passage]:
        """The base model's replies that pass."""
        pairs = zip(self.ruled, self._context.base(self.ruled), strict=True)
        return [self._reply(example, outcome) for example, outcome in pairs if outcome.by_text]

    def first(self, steer: Steer) -> list[Marked]:
        return self._mended(self.ruled, self._context.base(self.ruled), steer, may_sample=False)

    def later(self, steer: Steer, learn: Callable[[list[Marked]], None]) -> float:
        """A mended reply parts from the model's own, so what follows an edit shows only once it is learnt.

        Returns the share of the failures that the last round began with.
        """
        failing, share = self._context.wrong(self.ruled), 0.0
        for number in range(2, self._config.rounds + 1 if failing else 0):
            with heading(f"Round {number}"):
                with self._context.base_model() as runner, steer():
                    outcomes = score(runner, failing, "Writing replies")
                share = sum(not outcome.by_text for outcome in outcomes) / len(failing)
                if not (mended := self._mended(failing, outcomes, steer, may_sample=True)):
                    break
                learn(mended)
        return share

    def _reply(self, example: Example, outcome: Outcome) -> Passage:
        encoder = self._context.runner.encoder
        return reply_passage(encoder, example.context, tuple(outcome.tokens), outcome.ended)

    def _mended(
        self, examples: list[Example], outcomes: list[Outcome], steer: Steer, may_sample: bool
    ) -> list[Marked]:
        """Each failing reply's least change that passes, with the tokens that make the change marked."""
        context = self._context
        targets = list(edited_targets(examples, outcomes, context.mend))
        unsolved = [at for at, target in enumerate(targets) if not (target or outcomes[at].by_text)]
        if unsolved and (may_sample or not any(targets)):
            rows, replies = [examples[at] for at in unsolved], [outcomes[at] for at in unsolved]
            with context.base_model() as runner, steer():
                samples = sampled_targets(runner, rows, replies, self._config.samples, seed=context.seed)
            for at, target in zip(unsolved, samples, strict=True):
                targets[at] = target
        if failing := sum(not outcome.by_text for outcome in outcomes):
            log.info("Found a passing reply for %d of the %d that fail.", sum(map(bool, targets)), failing)
        marked = []
        for example, outcome, target in zip(examples, outcomes, targets, strict=True):
            if target:
                passage = answer_passage(with_answer(context.runner.encoder, example, target))
                marked.append(Marked(passage, edited_places(self._reply(example, outcome), passage)))
        return marked


def edited_places(old: Passage, new: Passage) -> list[int]:
    """The new reply's tokens that the old one lacks, and the first token after each stretch that was cut."""
    old_tokens, new_tokens = old.tokens[new.start :], new.tokens[new.start :]
    places: set[int] = set()
    for kind, _, _, start, stop in SequenceMatcher(None, old_tokens, new_tokens, False).get_opcodes():
        if kind != "equal":
            places.update(range(start, min(max(stop, start + 1), len(new_tokens))))
    return sorted(places) or [len(new_tokens) - 1]
