"""`adapt` under a rule, on the last MLP's output projection alone.

The logits are linear in such an update, so one pass over each reply gives all that training needs, and every
step can see every token. No later position reads what it writes, so it rewords far less than a deep one.
"""

import random
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import Tensor

from rasteer.config.methods import LastLayerConfig
from rasteer.measure.guard import Passage
from rasteer.methods.adapt.choices import Choices, Positions, recurring_edits
from rasteer.methods.adapt.targets import Edited
from rasteer.methods.context import Context
from rasteer.model.anatomy.parts import device_of
from rasteer.model.anatomy.sites import Anatomy, Site
from rasteer.model.execution.batching import Batch
from rasteer.model.execution.vocabulary import reduce_logits
from rasteer.model.hooks.capture import capture
from rasteer.patches.change import Change
from rasteer.patches.low_rank import LowRank, rounded


def last_site(anatomy: Anatomy, sites: Sequence[Site]) -> Site | None:
    """The one of these whose output goes straight to the final norm, if there is one."""
    last = (site for site in sites if (site.kind, site.layer) == ("neurons", anatomy.shape.layers - 1))
    return next(last, None) if anatomy.has_lens else None


class LastLayer:
    def __init__(self, context: Context, site: Site, config: LastLayerConfig) -> None:
        self._context, self._site, self._config = context, site, config
        # A cap on the logits changes no choice between tokens, and would make them nonlinear.
        self._anatomy = replace(context.runner.anatomy, logit_cap=None)
        self._read: dict[Passage, Positions] = {}
        self._mended: list[Edited] = []
        self.update = LowRank()

    def applied(self) -> AbstractContextManager[None]:
        return Change({}, self.update).steer(self._context.runner)()

    def learn(self, held: Sequence[Passage], mended: Sequence[Edited]) -> None:
        """Train afresh, on these and all earlier mended replies. If no edit recurs, nothing is learnt."""
        guard = self._context.guard
        self._mended += mended
        replies = self._sample(self._mended) + self._sample([Edited(passage, ()) for passage in held])
        texts = guard.samples("train") + guard.long_replies() + guard.kept_text("train")
        everyday = self._sample([Edited(passage, ()) for passage in texts])
        positions = self._positions([marked.passage for marked in replies + everyday])
        if edits := recurring_edits(replies, positions.top[:, 0].tolist(), self._config):
            choices = Choices(self._anatomy, self._site, positions, edits, self._config)
            factors = rounded(*(factor.cpu().numpy() for factor in choices.solve(self._context.seed)))
            self.update = LowRank({self._site.name: factors})

    def _sample(self, replies: Sequence[Edited]) -> list[Edited]:
        """As many as memory allows."""
        room, sample = self._config.most_positions, []
        for marked in random.Random(self._context.seed).sample(replies, len(replies)):
            if room > 0 and len(marked.passage):
                room -= len(marked.passage)
                sample.append(marked)
        return sample

    def _positions(self, passages: Sequence[Passage]) -> Positions:
        unread = [passage for passage in dict.fromkeys(passages) if passage not in self._read]
        with self._context.base_model() as runner, runner.reusing_prefix():
            parts = runner.map(unread, Passage.spans, self._read_batch, "Reading replies")
        self._read.update(zip(unread, parts, strict=True))
        columns = zip(*(self._read[passage] for passage in passages), strict=True)
        return Positions(*(torch.cat(column).to(device_of(self._site.module)) for column in columns))

    def _read_batch(self, passages: list[Passage], batch: Batch) -> list[Positions]:
        def likeliest(logits: Tensor, _: slice) -> Sequence[Tensor]:
            return logits.topk(self._config.rivals)

        captured, slots = capture(self._context.runner, batch, [self._site]), batch.all_slots
        inputs = captured.activations[self._site.path].to(captured.spread) / captured.spread
        states = captured.states[slots]
        columns = states.float(), inputs[slots], *reduce_logits(self._anatomy, states, likeliest)
        by_passage = (column.cpu().split(list(map(len, passages))) for column in columns)
        return [Positions(*parts) for parts in zip(*by_passage, strict=True)]
