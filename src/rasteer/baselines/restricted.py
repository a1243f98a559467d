"""Restricting the output to the valid answers, which are those of the train rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from rasteer.config.baselines import BASELINES
from rasteer.measure.accuracy import Outcome, score_change
from rasteer.measure.examples import Example, encode_rows, hash_examples
from rasteer.methods.base import Method, NotApplicable
from rasteer.methods.context import Candidate
from rasteer.model.chat.encoding import Tokens
from rasteer.model.execution.batching import Batch, Span
from rasteer.patches.change import Change
from rasteer.storage import cached_json
from rasteer.tasks import Row


class Restricted(Method):
    """Decode greedily among the valid tokens, or take the likeliest whole answer."""

    def propose(self, train: Sequence[Example], varied: bool) -> list[Candidate]:
        if any(example.has_distractors for example in train):
            raise NotApplicable("Rows with distractors are already scored among the valid answers.")
        if len(self._answers) == 1:
            raise NotApplicable("Every train row has the same answer, so the model would have no choice.")
        if not (dev := self.context.dev):
            raise NotApplicable("It needs dev rows, to tell whether the answers are a closed set.")
        covered = sum(example.answer.tokens in self._answers for example in dev) / len(dev)
        if covered < BASELINES.least_covered:
            raise NotApplicable(f"The answers are no closed set: train rows have {covered:.0%} of dev's.")
        scorers = {"greedy": self.greedy}
        if len(self._answers) <= BASELINES.most_compared:
            scorers["likeliest"] = self.likeliest
        return [
            Candidate(f"{name} of {len(self._answers)} answers", Change(), 0.0, True, scorer=scorer)
            for name, scorer in scorers.items()
        ]

    def greedy(self, examples: Sequence[Example]) -> list[Outcome]:
        runner = self.context.runner
        key = runner.key, sorted(self._answers), hash_examples(examples)
        leads = cached_json("scores", key, lambda: runner.map(examples, _spans, self._least_leads, "Scoring"))
        return list(map(_outcome, leads))

    @cached_property
    def _answers(self) -> dict[Tokens, Example]:
        return {example.answer.tokens: example for example in self.context.train}

    @cached_property
    def _following(self) -> dict[Tokens, set[int]]:
        following = defaultdict(set)
        for tokens in self._answers:
            for position, token in enumerate(tokens):
                following[tokens[:position]].add(token)
        return dict(following)

    def likeliest(self, examples: Sequence[Example]) -> list[Outcome]:
        runner = self.context.runner
        valid = {example.answer.text: example.row.answer for example in self._answers.values()}

        def among_valid(example: Example) -> Row:
            others = tuple(answer for text, answer in valid.items() if text != example.answer.text)
            return replace(example.row, distractors=others)

        encoded = encode_rows(runner.encoder, list(map(among_valid, examples)), self.context.match)
        pairs = zip(examples, score_change(runner, encoded, Change(), "Scoring"), strict=True)
        # An answer that no train row has was among the candidates only so that the row could be scored.
        return [outcome if example.answer.text in valid else _outcome(-1.0) for example, outcome in pairs]

    def _least_leads(self, examples: list[Example], batch: Batch) -> list[float]:
        logits = self.context.runner.logits(batch).cpu()
        return [
            self._least_lead(example.answer.tokens, logits[slots])
            for example, slots in zip(examples, batch.slots, strict=True)
        ]

    def _least_lead(self, tokens: Tokens, logits: Tensor) -> float:
        """Positive if restricted decoding gives `tokens`. `logits` is [tokens + 1, vocabulary].

        After a whole answer that begins a longer one, decoding goes on only if the model's own choice does.
        """
        if tokens not in self._answers:
            return -1.0
        leads = [1.0]
        for position, row in enumerate(logits):
            before = tokens[:position]
            allowed = self._following.get(before, set())
            due = set(tokens[position : position + 1])
            if due and (rivals := list(allowed - due)):
                leads.append(float(row[tokens[position]] - row[rivals].max()))
            if allowed and before in self._answers:
                goes_on = int(row.argmax()) in allowed
                leads.append(1.0 if goes_on == bool(due) else -1.0)
        return min(leads) if logits.amax(-1).isfinite().all() else -1.0


def _spans(example: Example) -> list[Span]:
    return [Span(example.context + example.answer.tokens, len(example.context) - 1)]


def _outcome(lead: float) -> Outcome:
    return Outcome(lead > 0, lead > 0, lead, "")
