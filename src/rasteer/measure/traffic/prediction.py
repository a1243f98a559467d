"""Which replies are wrong, predicted from a few answers by Gaussian process regression.

Rows are numbered, and `answers` maps a row to whether its reply is wrong. A score above zero predicts wrong.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
from scipy import stats

from rasteer.config.traffic import PREDICTION
from rasteer.measure.traffic.features import Features
from rasteer.measure.traffic.kinds import reply_kinds
from rasteer.tasks import Message, Prompt
from rasteer.tasks.copies import near_copy_key

Label = TypeVar("Label")


class Predictor:
    """For each prompt and its reply, `suspect` says whether it shows a sign of error."""

    def __init__(
        self, replies: Sequence[tuple[Prompt, Message]], features: Sequence[Features], suspect: Sequence[bool]
    ) -> None:
        names = reply_kinds([(near_copy_key(prompt), turn) for prompt, turn in replies])
        self.kinds = np.unique(names, return_inverse=True)[1]
        requests = np.stack([one.request for one in features], 1)
        self.request_kernel = np.mean([_cosines(depth) for depth in requests], 0)
        odds = np.array([(one.odds[0], one.odds[: PREDICTION.reply_tokens].min()) for one in features])
        # [rows, 2], from -1 for the surest reply to 1 for the least sure.
        unsureness = 1 - 2 * stats.rankdata(odds, axis=0) / len(odds)
        signs = np.column_stack([2.0 * np.array(suspect), unsureness])
        share = PREDICTION.request_share
        states = share * self.request_kernel + (1 - share) * _cosines(
            np.stack([one.reply for one in features])
        )
        # The same prompt may be right with one kind of reply, and wrong with another.
        same_kind = (1 + (self.kinds[:, None] == self.kinds)) / 2
        self.kernel = (states + PREDICTION.offset) * same_kind + PREDICTION.sign_weight * signs @ signs.T
        self._prior_from_signs = PREDICTION.prior + signs @ PREDICTION.sign_priors

    def scores(self, answers: Mapping[int, bool]) -> np.ndarray:
        """[rows]. An answered row has its answer, as 1 or -1, and any other is predicted from the rest.

        Failures alone would condemn all their neighbours. So a reply without an answer is weak evidence for
        right, and the weaker the more of its kind are confirmed.
        """
        answered, targets = list(answers), np.full(len(self.kernel), -1.0)
        targets[answered] = [1 if wrong else -1 for wrong in answers.values()]
        confirmed = Counter(self.kinds[row] for row, wrong in answers.items() if not wrong)
        noise = PREDICTION.unanswered_noise * np.array([1.0 + confirmed[kind] for kind in self.kinds]) ** 2
        for _ in range(2):  # In the second fit, likely cases of a bug no longer hide each other.
            noise[answered] = PREDICTION.noise
            scores = _leave_one_out(self.kernel, noise, targets, PREDICTION.prior)
            noise[scores > 0] = 1e6
        scores[answered] = targets[answered]
        return scores

    def posterior(
        self, answers: Mapping[int, bool], with_signs: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """From the answers alone: the mean [rows] and the covariance [rows, rows].

        `with_signs` starts from the belief that an unsure or suspect reply is likelier wrong.
        """
        rows = list(answers)
        prior = self._prior_from_signs if with_signs else np.full(len(self.kernel), PREDICTION.prior)
        targets = np.array([1.0 if wrong else -1.0 for wrong in answers.values()])
        gram = self.kernel[np.ix_(rows, rows)] + PREDICTION.noise * np.eye(len(rows))
        weights = np.linalg.solve(gram, self.kernel[rows])
        return prior + (targets - prior[rows]) @ weights, self.kernel - self.kernel[:, rows] @ weights

    def classify(self, labels: Mapping[int, Label], rows: Sequence[int]) -> list[Label]:
        """For each of `rows`, the label that a regression on the labelled rows scores highest."""
        known, classes = list(labels), list(dict.fromkeys(labels.values()))
        targets = np.array([[labels[row] == one for one in classes] for row in known], float)
        gram = self.kernel[np.ix_(known, known)] + PREDICTION.noise * np.eye(len(known))
        votes = self.kernel[list(rows)][:, known] @ np.linalg.solve(gram, targets)
        return [classes[best] for best in votes.argmax(1)]

    def likeness(self, failures: Sequence[int], answered: Sequence[int]) -> np.ndarray:
        """[rows]: how much each request is like those of `failures`, and unlike all the others.

        Each row is scored by a fit that leaves it out.
        """
        targets, noise = np.zeros(len(self.kernel)), np.full(len(self.kernel), PREDICTION.unanswered_noise)
        targets[list(failures)], noise[list(answered)] = 1, PREDICTION.search_noise
        return _leave_one_out(self.request_kernel, noise, targets, 0.0)


def _leave_one_out(kernel: np.ndarray, noise: np.ndarray, targets: np.ndarray, prior: float) -> np.ndarray:
    """Each row's target as predicted from all the others: [rows]."""
    inverse = np.linalg.inv(kernel + np.diag(noise))
    return targets - inverse @ (targets - prior) / inverse.diagonal()


def _cosines(vectors: np.ndarray) -> np.ndarray:
    """Between standardised vectors: [rows, hidden] -> [rows, rows]."""
    vectors = vectors.astype(np.float64)
    spread = vectors.std(0)
    # The floor keeps features that hardly vary from being blown up into noise.
    scaled = (vectors - vectors.mean(0)) / (spread + 0.3 * spread.mean() + 1e-12)
    unit = scaled / (np.linalg.norm(scaled, axis=1, keepdims=True) + 1e-12)
    return unit @ unit.T
