"""Correcting a model that is mostly right: raise the tokens that it gets wrong, and hold all the others."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from rasteer.config.methods import AdaptConfig, CorrectionConfig
from rasteer.config.traffic import TRAFFIC
from rasteer.measure.accuracy import score
from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage, answer_passage, guarded_tokens
from rasteer.measure.kl import base_states, passage_log_odds
from rasteer.measure.statistics import share_right
from rasteer.measure.traffic.features import odds_of
from rasteer.measure.traffic.follow_ups import follow_ups_to_hold
from rasteer.measure.traffic.prompts import instructions
from rasteer.measure.traffic.replies import Answered
from rasteer.measure.traffic.sampling import Nearness
from rasteer.methods.adapt.pseudo_labels import pseudo_labels
from rasteer.methods.adapt.rounds import Rounds
from rasteer.methods.adapt.sampling import TermSource
from rasteer.methods.adapt.targets import Edited, OutOfBounds, Target
from rasteer.methods.adapt.trainer import Step, Trainer, TrainingSet
from rasteer.methods.adapt.update import Update, trained_sites
from rasteer.methods.adapt.variations import Variations
from rasteer.methods.adapt.whitening import Text, guard_statistics
from rasteer.methods.context import Context
from rasteer.methods.losses import RowLoss, is_plain
from rasteer.methods.training import Term
from rasteer.tasks.copies import sample_rank


class Correction:
    """One update, trained on `train` beside the context's traffic, and under any rules that its rows have."""

    def __init__(
        self, context: Context, train: Sequence[Example], adapt: AdaptConfig, config: CorrectionConfig
    ) -> None:
        runner, self._context, self._steps = context.runner, context, adapt.steps
        self._rounds = Rounds(context, train, adapt.rounds)
        self._labelled = [example for example in train if not example.has_rule]
        self._wrong = context.wrong(self._labelled)
        self._predicted = pseudo_labels(context, self._labelled)
        self._config = config = self._preset(config, max(1, context.max_kl / adapt.usual_budget))
        self._loss = OutOfBounds(runner, config.slack)
        sites, everyday = trained_sites(runner, adapt.components, config.frozen_share), self._everyday()
        statistics = guard_statistics(runner, self._whitening_texts(everyday), sites, adapt, of_odds=True)
        # Replies are held where an earlier patch has put them, and everyday text where it was before any.
        self._base_states = {passage: statistics.states[passage] for passage in everyday}
        self._base_states |= base_states(runner, context.guard.kept_text("train"))
        self._update = Update(sites, statistics.whiteners, runner.shape.hidden, config, context.seed)

    def trained(self) -> Update:
        context, config, rng = self._context, self._config, random.Random(self._context.seed)
        later = config.replace(
            steps=tuple(round(config.later_share * steps) for steps in config.steps),
            learning_rate=config.later_share * config.learning_rate,
        )

        def learn(mended: list[Edited]) -> None:
            replayed, new = rng.sample(failures, min(len(failures), 2 * len(mended))), self._raised(mended)
            self._train([*new, *replayed], later, rng.getrandbits(32))
            failures.extend(new)

        if failures := self._failures():
            self._train(failures, config, context.seed)
            if self._predicted.doubtful and self._is_contradicted():
                right = [row for row in self._predicted.right if row not in self._predicted.doubtful]
                self._predicted = replace(self._predicted, right=right)
                self._train(failures, config, context.seed)
            self._rounds.later(self._update.applied, learn)
        return self._update

    def _preset(self, config: CorrectionConfig, looser: float) -> CorrectionConfig:
        """A budget that is `looser` times the usual one lets everyday text move further."""
        predicted = self._predicted
        if len([*self._wrong, *predicted.corrected, *predicted.needless_calls]) < config.few_failures:
            config = config.replace(**config.beside_few_failures)
        if self._rounds.ruled:
            config = config.replace(**config.under_a_rule)
        return config.replace(kl_weight=config.kl_weight / looser**0.5)

    def _is_contradicted(self) -> bool:
        with self._context.base_model() as runner, self._update.applied():
            outcomes = score(runner, self._wrong, "Scoring the failures")
        return share_right(outcomes, self._context.match) <= self._config.contradicted

    def _train(self, failures: list[Term], config: CorrectionConfig, seed: int) -> None:
        context, predicted = self._context, self._predicted
        recurring = [example for example in self._wrong if example not in predicted.isolated]
        variations = Variations(context, recurring, predicted.right, config) if config.dropped_words else None

        def vary(step: Step) -> Step:
            raised, near, *others = step
            if variations and not self._rounds.ruled:
                raised = variations(raised, near)
            return [raised, _as_far_as(near, raised), *others]

        everyday = list(self._base_states), config.guard_passages, 1.0
        rows = TrainingSet(failures, self._held_sources(), [everyday], self._base_states, vary=vary)
        with context.base_model():
            Trainer(context.runner, rows, config, seed, self._steps).run(self._update)

    def _failures(self) -> list[Term]:
        config, predicted = self._config, self._predicted
        passages = [answer_passage(example) for example in self._wrong if is_plain(example)]
        passages += [one.passage for one in predicted.corrected]
        row_loss = RowLoss(self._context.runner, config.raised_odds)
        return [
            *self._raised([*(Edited(passage, ()) for passage in passages), *self._rounds.first()]),
            *(Term(self._loss, target, 1.0) for target in self._lowered()),
            *(Term(row_loss, example, 1.0) for example in self._wrong if not is_plain(example)),
        ]

    def _lowered(self) -> list[Target]:
        """The starts of needless calls, whose place must not go to a reply that other prompts are taught."""
        taught = {passage.tokens[passage.start] for _, passage in self._predicted.corrected}
        starts = []
        for call in self._predicted.needless_calls:
            context, first = call.tokens[: call.start], call.tokens[call.start]
            starts.append(
                [Passage((*context, token), call.start) for token in [first, *sorted(taught - {first})]]
            )
        all_odds = iter(self._odds(list(chain(*starts))))
        return [
            Target.lowered(
                first,
                -self._config.raised_odds,
                guarded_tokens(rivals),
                torch.cat(list(islice(all_odds, 1 + len(rivals)))),
            )
            for first, *rivals in starts
        ]

    def _raised(self, corrected: Sequence[Edited]) -> list[Term]:
        """The first wrong token decides the reply, so it is raised furthest.

        An isolated failure shows no kind to learn, and pushing it far breaks other replies.
        """
        config, isolated, terms = self._config, set(map(answer_passage, self._predicted.isolated)), []
        all_odds = self._odds([one.passage for one in corrected])
        for (passage, places), odds in zip(corrected, all_odds, strict=True):
            wrong = sorted({*places, *(odds <= max(0.0, float(odds.min()))).nonzero()[:, 0].tolist()})
            floor, is_isolated = odds.clamp_max(config.sure_odds), passage in isolated
            floor[wrong] = config.isolated_odds if is_isolated else config.later_odds
            floor[[wrong[0], *places]] = config.isolated_odds if is_isolated else config.raised_odds
            weight = config.isolated_weight if is_isolated else 1.0
            terms.append(Term(self._loss, Target.raised(passage, floor, wrong[0]), weight))
        return terms

    def _held_sources(self) -> list[TermSource]:
        """The first holds the replies of the task's job that are most like the failures."""
        context, config = self._context, self._config
        own = self._held(self._confirmed()) + self._held_rows(self._predicted.right)
        likeness = 1 / np.linspace(1, config.likeness_decay, len(own))
        # A reply is reworded where the model nearly chose another token.
        close_calls = [float((term.item.floor < 1).sum()) / config.likeness_decay for term in own]
        guard = context.traffic.guard if context.traffic else []
        elsewhere = [row for row in guard if len(row.passage) and not row.logged.in_task]
        others = self._held_rows(elsewhere) + self._held(list(map(answer_passage, context.protected)))
        failing_jobs = {instructions(example.row.prompt) for example in self._wrong}
        is_failing_elsewhere = any(instructions(row.logged.prompt) in failing_jobs for row in elsewhere)
        sources = [
            TermSource(own, config.near_rows, likeness.tolist()),
            TermSource(own, config.whole_rows, close_calls, config.whole_tokens),
            TermSource(self._follow_ups, 1),
            TermSource(others, config.near_rows if is_failing_elsewhere else 1),
        ]
        alike = [
            term._replace(weight=config.alike_share * term.weight)
            for term in self._held_rows(_most_alike(elsewhere, self._wrong))
        ]
        # Even an empty source takes a seed, and so would change every draw of a repair with one job.
        return [*sources, TermSource(alike, 1, [1.0] * len(alike))] if alike else sources

    def _confirmed(self) -> list[Passage]:
        wrong, passing = set(map(id, self._wrong)), self._rounds.passing()
        answers = [answer_passage(example) for example in self._labelled if id(example) not in wrong]
        return answers + random.Random(self._context.seed).sample(passing, len(passing))

    @cached_property
    def _follow_ups(self) -> list[Term]:
        context, predicted = self._context, self._predicted
        return self._held(
            follow_ups_to_hold(
                context.runner, context.earlier, predicted.rewritten, predicted.right, context.seed
            )
        )

    def _odds(self, passages: Sequence[Passage]) -> list[Tensor]:
        return passage_log_odds(self._context.runner, passages, self._context.earlier, "Reading replies")

    def _held(self, passages: Sequence[Passage], odds: Sequence[Tensor] | None = None) -> list[Term]:
        config, passages = self._config, [passage for passage in passages if len(passage)]
        return [
            Term(self._loss, Target.held(passage, own, config.sure_odds), config.held_weight)
            for passage, own in zip(passages, odds or self._odds(passages), strict=True)
        ]

    def _held_rows(self, rows: Sequence[Answered]) -> list[Term]:
        return self._held([row.passage for row in rows], self._odds_of_rows(rows))

    def _odds_of_rows(self, rows: Sequence[Answered]) -> list[Tensor]:
        known = self._predicted.odds
        new = [row for row in rows if row not in known]
        known |= zip(new, odds_of(self._context.runner, self._context.earlier, new), strict=True)
        return [known[row] for row in rows]

    def _everyday(self) -> list[Passage]:
        return self._context.guard.samples("train")[::2]

    def _whitening_texts(self, everyday: list[Passage]) -> list[Text]:
        """From the start of the log's random sample, so that a run with more answers reuses them."""
        context, config = self._context, self._config
        drawn = [row for row in context.traffic.drawn if len(row.passage)] if context.traffic else []
        drawn.sort(key=lambda row: sample_rank(row.logged.template, context.seed))
        own, others = ([row for row in drawn if row.logged.in_task == in_task] for in_task in (True, False))
        typical, rest = own[: config.typical_rows], own[config.typical_rows : config.searched_rows]
        odds = dict(zip(rest, self._odds_of_rows(rest), strict=True))
        typical += sorted(rest, key=lambda row: -int((odds[row] < 1).sum()))[: config.close_rows]
        return [
            Text([row.passage for row in typical] + self._rounds.passing() or everyday),
            Text([row.passage for row in others[: config.typical_rows // 2]], config.other_whitening),
            Text(everyday, config.everyday_whitening),
        ]


def _most_alike(rows: Sequence[Answered], failures: Sequence[Example]) -> list[Answered]:
    """Those of another job's rows whose prompts share most rare words with the failures."""
    nearness = Nearness([example.row.prompt for example in failures])
    for row in rows:
        nearness.count(row.logged.prompt)
    return sorted(rows, key=lambda row: -nearness.of(row.logged.prompt))[: TRAFFIC.other_nearest_rows]


def _as_far_as(held: Sequence[Term], failures: Sequence[Term]) -> list[Term]:
    """A reply that starts as a failure's does is held only up to where that goes wrong, to save time."""
    return [
        term._replace(item=term.item.as_far_as(failure.item)) if isinstance(failure.item, Target) else term
        for term, failure in zip(held, [*failures] * len(held), strict=False)
    ]
