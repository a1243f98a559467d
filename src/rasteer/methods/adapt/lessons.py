"""From failures, traffic and rules to what `Correcting` lifts and holds."""

import random
from collections.abc import Mapping, Sequence

from torch import Tensor

from rasteer.config.methods import AdaptConfig, CorrectingConfig
from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage, answer_passage, guarded_tokens
from rasteer.measure.kl import base_states
from rasteer.measure.traffic.prompts import instructions
from rasteer.measure.traffic.replies import Answered, is_suspect
from rasteer.methods.adapt.correcting import Correcting, Failure, Lesson, Marked
from rasteer.methods.adapt.rounds import Rounds
from rasteer.methods.adapt.update import Update
from rasteer.methods.adapt.variations import Variations
from rasteer.methods.adapt.whitening import Text, guard_statistics
from rasteer.methods.context import Context
from rasteer.methods.losses import is_plain
from rasteer.model.anatomy.parts import device_of
from rasteer.model.anatomy.sites import Site
from rasteer.model.execution.vocabulary import token_log_odds
from rasteer.patches.low_rank import LowRank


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
        self._context, self._config, self._steps = context, config, adapt.steps
        self._rounds = Rounds(context, train, adapt.rounds)
        self._answered = [example for example in train if not example.has_rule]
        self._wrong = context.wrong(train)
        runner, everyday = context.runner, context.guard.samples("train")
        texts = [
            Text(self._typical() or everyday),
            Text(self._other_systems(), config.other_weight),
            Text(everyday, config.everyday_weight),
        ]
        statistics = guard_statistics(runner, texts, sites, adapt, of_odds=True)
        kept = context.guard.kept_text("train")
        self._everyday = {passage: statistics.states[passage] for passage in everyday} | base_states(
            runner, kept
        )
        # Replies are held where an earlier patch has put them, and everyday text where it was before any.
        self._states: dict[Passage, Tensor] = {} if context.earlier else dict(statistics.states)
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
        steps = round(config.later_share * config.least_steps)
        later = config.replace(
            least_steps=steps, slow_steps=steps, learning_rate=config.later_share * config.learning_rate
        )

        def learn(mended: list[Marked]) -> None:
            replayed = rng.sample(failures, min(len(failures), 2 * len(mended)))
            self._train([*mended, *replayed], later, rng.getrandbits(32))
            failures.extend(mended)

        failures = self._wrong_tokens([example for example in self._wrong if not example.has_rule])
        failures += self._rounds.first(self._update.applied)
        self._train(failures, config, context.seed)
        if failures:
            self._rounds.later(self._update.applied, learn)
        return self._update

    def _train(self, failures: list[Failure], config: CorrectingConfig, seed: int) -> None:
        if not failures:
            return
        context, usual = self._context, self._usual()
        guard = self._labelled_right() + [row.passage for row in usual]
        elsewhere = (
            [row for row in context.traffic.guard if not row.logged.in_task] if context.traffic else []
        )
        others = [row.passage for row in elsewhere] + list(map(answer_passage, context.protected))
        failing_jobs = {instructions(example.row.prompt) for example in self._wrong}
        if any(instructions(row.logged.prompt) in failing_jobs for row in elsewhere):
            config = config.replace(other_rows=config.guard_rows)
        mended = [failure.passage for failure in failures if isinstance(failure, Marked)]
        varied = None if self._rounds.ruled else Variations(context, self._wrong, usual, config)
        lesson = Lesson(
            failures, guard, others, self._base_states([*guard, *others, *mended]), self._everyday, varied
        )
        with context.base_model():
            Correcting(context.runner, lesson, config, self._steps, seed).run(self._update)

    def _typical(self) -> list[Passage]:
        """The task's replies to whiten by. They are the same when the user comes back with more failures."""
        logged = self._context.traffic.drawn if self._context.traffic else []
        in_task = [row.passage for row in logged if row.logged.in_task and not row.logged.held_out]
        return in_task + self._rounds.passing()

    def _other_systems(self) -> list[Passage]:
        traffic = self._context.traffic
        logged = traffic.drawn if traffic else []
        return [row.passage for row in logged if not (row.logged.in_task or row.logged.held_out)]

    def _labelled_right(self) -> list[Passage]:
        wrong, passing = set(map(id, self._wrong)), self._rounds.passing()
        answers = [answer_passage(example) for example in self._answered if id(example) not in wrong]
        return answers + random.Random(self._context.seed).sample(passing, len(passing))

    def _usual(self) -> list[Answered]:
        """The task's guard traffic, most like the failures first. Likely cases of the bug are left out."""
        likeness = self._context.likeness(self._wrong)
        rows = [row for row in likeness if not (row.logged.held_out or is_suspect(likeness[row]))]
        return sorted(rows, key=lambda row: -likeness[row])

    def _base_states(self, passages: Sequence[Passage]) -> Mapping[Passage, Tensor]:
        with self._context.base_model() as runner:
            self._states |= base_states(
                runner, [one for one in dict.fromkeys(passages) if one not in self._states]
            )
        return self._states

    def _wrong_tokens(self, failures: Sequence[Example]) -> list[Failure]:
        marked: list[Failure] = [example for example in failures if not is_plain(example)]
        passages = [answer_passage(example) for example in failures if is_plain(example)]
        runner, states = self._context.runner, self._base_states(passages)
        for passage in passages:
            _, leads = token_log_odds(
                runner.anatomy,
                states[passage].to(device_of(runner.anatomy.unembedding)),
                guarded_tokens([passage]),
            )
            marked.append(Marked(passage, (leads <= max(0.0, float(leads.min()))).nonzero()[:, 0].tolist()))
        return marked
