"""From failures, traffic and rules to the tokens that `Correcting` raises and holds."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from rasteer.config.methods import AdaptConfig, CorrectingConfig
from rasteer.measure.accuracy import score
from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage, answer_passage
from rasteer.measure.kl import base_states, passage_log_odds
from rasteer.measure.replies import greedy_replies
from rasteer.measure.statistics import share_right
from rasteer.measure.traffic.features import features_of
from rasteer.measure.traffic.follow_ups import Rewritten, follow_ups_to_hold
from rasteer.measure.traffic.prompts import instructions
from rasteer.measure.traffic.replies import Answered
from rasteer.methods.adapt.correcting import Correcting, Failure, TrainingSet
from rasteer.methods.adapt.pseudo_labels import pseudo_labels
from rasteer.methods.adapt.rounds import Rounds
from rasteer.methods.adapt.targets import Edited, Target
from rasteer.methods.adapt.update import Update
from rasteer.methods.adapt.variations import Variations
from rasteer.methods.adapt.whitening import GuardStatistics, Text, guard_statistics
from rasteer.methods.context import Context
from rasteer.methods.losses import is_plain
from rasteer.model.anatomy.sites import Site
from rasteer.patches.low_rank import LowRank
from rasteer.tasks.copies import sample_rank


def is_correction(context: Context) -> bool:
    """Whether the model's own replies show what it does in this task. Otherwise the task is taught afresh."""
    guard = context.traffic.guard if context.traffic else []
    return context.has_rules or any(row.logged.in_task for row in guard)


class Correction:
    """One update, trained on `train` beside the context's traffic, and under any rules that its rows have."""

    def __init__(
        self,
        context: Context,
        train: Sequence[Example],
        sites: Sequence[Site],
        adapt: AdaptConfig,
        config: CorrectingConfig,
    ) -> None:
        self._context, self._steps = context, adapt.steps
        self._rounds = Rounds(context, train, adapt.rounds)
        self._labelled = [example for example in train if not example.has_rule]
        self._wrong = context.wrong(self._labelled)
        self._predicted = predicted = pseudo_labels(context, self._labelled)
        self._is_few = (
            len([*self._wrong, *predicted.corrected, *predicted.needless_calls]) < config.few_failures
        )
        self._config = config.replace(**config.beside_few_failures) if self._is_few else config
        runner, everyday = context.runner, context.guard.samples("train")[:: config.everyday_stride]
        statistics = self._statistics(sites, adapt, everyday)
        # Replies are held where an earlier patch has put them, and everyday text where it was before any.
        self._everyday = {passage: statistics.states[passage] for passage in everyday}
        self._everyday |= base_states(runner, context.guard.kept_text("train"))
        self._update = Update(
            sites,
            statistics.whiteners,
            runner.shape.hidden,
            config.rank,
            config.noise,
            context.seed,
            config.radius,
            LowRank(),
        )

    def trained(self) -> Update:
        context, config, rng = self._context, self._config, random.Random(self._context.seed)
        later = config.replace(
            least_steps=round(config.later_share * config.least_steps),
            learning_rate=config.later_share * config.learning_rate,
        )

        def learn(mended: list[Edited]) -> None:
            replayed, new = rng.sample(failures, min(len(failures), 2 * len(mended))), self._failures(mended)
            self._train([*new, *replayed], later, rng.getrandbits(32))
            failures.extend(new)

        passages = [answer_passage(example) for example in self._wrong if is_plain(example)]
        passages += [one.passage for one in self._predicted.corrected]
        failures = self._failures([*(Edited(passage, ()) for passage in passages), *self._rounds.first()])
        failures += [
            Failure(Target.lowered(call, -config.raised_odds)) for call in self._predicted.needless_calls
        ]
        failures += [Failure(example) for example in self._wrong if not is_plain(example)]
        if failures:
            self._train(failures, config, context.seed)
            if self._predicted.doubtful and self._is_contradicted():
                right = [row for row in self._predicted.right if row not in self._predicted.doubtful]
                self._predicted = replace(self._predicted, right=right)
                self._train(failures, config, context.seed)
            self._rounds.later(self._update.applied, learn)
        return self._update

    def _is_contradicted(self) -> bool:
        """If most failures cannot be learnt beside their look-alikes, those are cases of the bug too."""
        with self._context.base_model() as runner, self._update.applied():
            outcomes = score(runner, self._wrong, "Scoring the failures")
        return share_right(outcomes, self._context.match) <= 0.5

    def _train(self, failures: list[Failure], config: CorrectingConfig, seed: int) -> None:
        context, right = self._context, self._predicted.right
        elsewhere = [row for row in self._guard() if not row.logged.in_task]
        failing_jobs = {instructions(example.row.prompt) for example in self._wrong}
        if any(instructions(row.logged.prompt) in failing_jobs for row in elsewhere):
            config = config.replace(other_rows=config.near_rows)
        recurring = [example for example in self._wrong if example not in self._predicted.isolated]
        rows = TrainingSet(
            failures,
            self._held(self._confirmed()) + self._held_rows(right),
            self._follow_ups,
            self._held_rows(elsewhere) + self._held(list(map(answer_passage, context.protected))),
            self._everyday,
            Variations(context, recurring, right, config)
            if self._is_few and not self._rounds.ruled
            else None,
        )
        with context.base_model():
            Correcting(context.runner, rows, config, self._steps, seed).run(self._update)

    def _failures(self, corrected: Sequence[Edited]) -> list[Failure]:
        """The first wrong token decides the reply, so it is raised furthest.

        An isolated failure shows no kind to learn, and pushing it far breaks other replies.
        """
        config, failures = self._config, []
        isolated = set(map(answer_passage, self._predicted.isolated))
        for (passage, places), odds in zip(
            corrected, self._odds([one.passage for one in corrected]), strict=True
        ):
            wrong = sorted({*places, *(odds <= max(0.0, float(odds.min()))).nonzero()[:, 0].tolist()})
            floor = odds.clamp_max(config.sure_odds)
            is_isolated = passage in isolated
            floor[wrong] = config.isolated_odds if is_isolated else config.later_odds
            floor[[wrong[0], *places]] = config.isolated_odds if is_isolated else config.raised_odds
            weight = config.isolated_weight if is_isolated else 1.0
            failures.append(Failure(Target.raised(passage, floor), wrong[0], weight))
        return failures

    def _guard(self) -> list[Answered]:
        return (
            [row for row in self._context.traffic.guard if len(row.passage)] if self._context.traffic else []
        )

    def _confirmed(self) -> list[Passage]:
        wrong, passing = set(map(id, self._wrong)), self._rounds.passing()
        answers = [answer_passage(example) for example in self._labelled if id(example) not in wrong]
        return answers + random.Random(self._context.seed).sample(passing, len(passing))

    @cached_property
    def _follow_ups(self) -> list[Target]:
        context, predicted = self._context, self._predicted
        runner, parse = context.runner, context.runner.encoder.parse_reply
        if not (context.traffic and self._wrong):
            return []
        contexts = [example.context for example in self._wrong]
        said = greedy_replies(runner, context.earlier, contexts, context.traffic.length)
        texts = [
            (row.row.prompt, old.text, row.answer.text) for row, old in zip(self._wrong, said, strict=True)
        ]
        for row, passage in predicted.corrected:
            text = runner.encoder.continuation(row.context, passage.tokens[passage.start : -1])
            texts.append((row.logged.prompt, row.reply.text, text))
        rewritten = [Rewritten(prompt, parse(prompt, old), parse(prompt, new)) for prompt, old, new in texts]
        return self._held(
            follow_ups_to_hold(runner, context.earlier, rewritten, predicted.right, context.seed)
        )

    def _odds(self, passages: Sequence[Passage]) -> list[Tensor]:
        return passage_log_odds(self._context.runner, passages, self._context.earlier, "Reading replies")

    def _held(self, passages: Sequence[Passage]) -> list[Target]:
        passages = [passage for passage in passages if len(passage)]
        pairs = zip(passages, self._odds(passages), strict=True)
        return [Target.held(passage, odds, self._config.sure_odds) for passage, odds in pairs]

    def _held_rows(self, rows: Sequence[Answered]) -> list[Target]:
        pairs = zip(rows, self._odds_of_rows(rows), strict=True)
        return [Target.held(row.passage, odds, self._config.sure_odds) for row, odds in pairs]

    def _odds_of_rows(self, rows: Sequence[Answered]) -> list[Tensor]:
        """They are among the features, which `review` and the prediction have left in the cache."""
        replies = [(row.logged.prompt, row.passage) for row in rows]
        return [
            torch.tensor(one.odds)
            for one in features_of(self._context.runner, self._context.earlier, replies)
        ]

    def _statistics(
        self, sites: Sequence[Site], adapt: AdaptConfig, everyday: list[Passage]
    ) -> GuardStatistics:
        """From the start of the log's random sample, so that a run with more answers reuses them."""
        context, config = self._context, self._config
        drawn = [row for row in context.traffic.drawn if len(row.passage)] if context.traffic else []
        drawn.sort(key=lambda row: sample_rank(row.logged.template, context.seed))
        own, others = ([row for row in drawn if row.logged.in_task == in_task] for in_task in (True, False))
        typical, rest = own[: config.typical_rows], own[config.typical_rows : config.searched_rows]
        close_calls = {
            row: int((odds < 1).sum()) for row, odds in zip(rest, self._odds_of_rows(rest), strict=True)
        }
        typical += sorted(rest, key=lambda row: -close_calls[row])[: config.close_rows]
        texts = [
            Text([row.passage for row in typical] + self._rounds.passing() or everyday),
            Text([row.passage for row in others[: config.typical_rows // 2]], config.other_whitening),
            Text(everyday, config.everyday_whitening),
        ]
        return guard_statistics(context.runner, texts, sites, adapt, of_odds=True)
