"""Running counts for the heads or the neurons of one layer."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from rasteer import workers
from rasteer.diagnosis.lens.decisions import Decision
from rasteer.diagnosis.lens.logits import Lens, is_promoted
from rasteer.diagnosis.lens.promotion import head_largest, neuron_range
from rasteer.model.anatomy.sites import Site


class Tally:
    """Counts for one site, with `answers` as the tokens whose promotion is followed."""

    def __init__(self, site: Site, lens: Lens, answers: list[int], groups: int, threshold: float) -> None:
        self.site, self._lens, self._answers, self._threshold = site, lens, answers, threshold
        self._column = {token: column for column, token in enumerate(answers)}
        self.right = torch.zeros(groups, site.count)
        self.recalled = torch.zeros(groups, site.count)
        self.contribution = torch.zeros(site.count)
        self.near_top = torch.ones(site.count, dtype=torch.bool)
        # [answers, count]: promotions of each token on the rows where it is right.
        self._deserved = sparse.csr_array((len(answers), site.count), dtype=np.float32)

    def _directions(self) -> Tensor:
        return self.site.directions().to(self._lens.device)

    def add(self, values: Tensor, notes: Sequence[tuple[Decision, int]]) -> None:
        """`values` is [rows, inputs], and `notes` holds each row's decision and group."""
        decisions, groups = zip(*notes, strict=True)
        right, promoted = self._judge(values.to(self._lens.device), decisions)
        recalled = promoted.cpu()
        self.right.index_add_(0, torch.tensor(groups), right.cpu().float())
        self.recalled.index_add_(0, torch.tensor(groups), recalled.float())
        rows, components = recalled.nonzero().numpy().T
        columns = np.array([self._column[decision.token] for decision in decisions])[rows]
        ones = np.ones(len(rows), dtype=np.float32)
        self._deserved += sparse.csr_array((ones, (columns, components)), shape=self._deserved.shape)

    def add_mistakes(self, values: Tensor, contrasts: list[Tensor]) -> None:
        """Each row's contrast [hidden] turns a write into its effect on (right logit - wrong logit)."""
        effects = values.to(contrasts[0].device) * (torch.stack(contrasts) @ self._directions().T)
        self.contribution += effects.sum(0).view(self.site.count, -1).sum(1).cpu()

    def false_alarms(self, weights: Tensor) -> Tensor:
        """Promotions of tokens on rows with another answer: weights [groups, answers] -> [groups, count]."""
        deserved = torch.from_numpy(weights.double().numpy() @ self._deserved)
        return workers.summed(self._promotions(weights.double()) - deserved).clamp_min(0).float()

    def _judge(self, values: Tensor, decisions: Sequence[Decision]) -> tuple[Tensor, Tensor]:
        """Whether the right token beats its rivals, and whether it is promoted: each [rows, count]."""
        raise NotImplementedError

    def _promotions(self, weights: Tensor) -> Tensor:
        raise NotImplementedError


def _contest(decisions: Sequence[Decision]) -> tuple[Tensor, Tensor]:
    """The distinct tokens, and for each row their indices [rows, 1 + rivals]: the right one first."""
    widest = max(len(decision.rivals) for decision in decisions)
    table = [(d.token, *d.rivals, *d.rivals[:1] * (widest - len(d.rivals))) for d in decisions]
    return torch.tensor(table).unique(return_inverse=True)


class HeadTally(Tally):
    def __init__(self, site: Site, lens: Lens, answers: list[int], groups: int, threshold: float) -> None:
        super().__init__(site, lens, answers, groups, threshold)
        self._promoted = torch.zeros(len(answers), site.count, dtype=torch.float64)

    def _judge(self, values: Tensor, decisions: Sequence[Decision]) -> tuple[Tensor, Tensor]:
        site, lens = self.site, self._lens
        directions = self._directions().reshape(site.count, site.width, -1)
        by_head = values.view(-1, site.count, site.width).transpose(0, 1).contiguous()
        tokens, places = _contest(decisions)
        readers = directions @ lens.columns(tokens)
        pairs = zip(by_head, readers, strict=True)
        contests = torch.stack([(head @ reader).gather(1, places.to(head.device)) for head, reader in pairs])
        readers = directions @ lens.columns(self._answers)
        best = torch.stack([(head @ reader).amax(1) for head, reader in zip(by_head, readers, strict=True)])
        largest = head_largest(lens, by_head, directions, best, self._threshold)
        own_token = range(len(decisions)), [self._column[decision.token] for decision in decisions]
        recalled = []
        for head in range(site.count):
            promoted = is_promoted(by_head[head] @ readers[head], largest[head, :, None], self._threshold)
            self._promoted[:, head] += promoted.sum(0).cpu()
            recalled.append(promoted[own_token])
        return (contests[..., 0] > contests[..., 1:].amax(-1)).T, torch.stack(recalled, 1)

    def _promotions(self, weights: Tensor) -> Tensor:
        return weights @ self._promoted


class NeuronTally(Tally):
    """A neuron's logits are one fixed row times its activation, so only the activation's sign matters."""

    def __init__(self, site: Site, lens: Lens, answers: list[int], groups: int, threshold: float) -> None:
        super().__init__(site, lens, answers, groups, threshold)
        directions = self._directions()
        largest, self.near_top = neuron_range(lens, directions, answers, threshold)
        logits = (directions @ lens.columns(answers)).T
        # [2, answers, count]: what a positive activation promotes, and what a negative one does.
        self._promotes = is_promoted(torch.stack([logits, -logits]), largest[:, None], threshold)
        self._signs = torch.zeros(2, site.count, dtype=torch.float64)

    def _judge(self, values: Tensor, decisions: Sequence[Decision]) -> tuple[Tensor, Tensor]:
        tokens, places = _contest(decisions)
        contests, which = places.unique(dim=0, return_inverse=True)
        logits = (self._directions() @ self._lens.columns(tokens)).T.contiguous()
        due = logits[contests[:, 0]]
        highest, lowest = torch.ones_like(due, dtype=torch.bool), torch.ones_like(due, dtype=torch.bool)
        for rival in contests[:, 1:].T:
            highest &= due > logits[rival]
            lowest &= due < logits[rival]
        positive, negative = values > 0, values < 0
        self._signs += torch.stack([positive.sum(0), negative.sum(0)]).cpu()
        promotes = self._promotes[:, [self._column[decision.token] for decision in decisions]]
        right = (positive & highest[which]) | (negative & lowest[which])
        return right, (positive & promotes[0]) | (negative & promotes[1])

    def _promotions(self, weights: Tensor) -> Tensor:
        pairs = zip(self._promotes.cpu(), self._signs, strict=True)
        return torch.stack([weights @ promotes.double() * rows for promotes, rows in pairs]).sum(0)
