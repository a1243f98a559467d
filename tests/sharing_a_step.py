"""Three training steps, of which the last has fewer rows than there are processes. Run it with torchrun."""

import torch
from plain import running
from tiny import tiny_model

from rasteer import workers
from rasteer.methods.training import Plan, Term, train
from rasteer.model.execution.batching import Span


class SquaredState:
    rows = 0

    def spans(self, token):
        return [Span((5, token), 1)]

    def __call__(self, tokens, states):
        self.rows += len(tokens)
        return (states - 1).square().sum(1), states[:, 0]


class ThreeSteps(Plan):
    steps = 3

    def __init__(self):
        self.loss, self.losses = SquaredState(), []

    def learning_rate_scale(self, step):
        return 1.0

    def terms(self, step):
        return [Term(self.loss, 90 - 7 * row, 1 / (row + 1)) for row in range((8, 5, 1)[step])]

    def observe(self, step, terms, scores):
        self.losses += [score.loss for score in scores]


def trained():
    shift, plan = torch.zeros(32, requires_grad=True), ThreeSteps()
    with running(tiny_model("llama")) as runner:
        module = runner.anatomy.sites[0].module

        def steer():
            return module.register_forward_hook(lambda module, args, output: output + shift)

        train(runner, plan, torch.optim.SGD([shift], 0.1), steer, "Training")
    return {"shift": shift.detach(), "losses": torch.tensor(plan.losses), "rows": plan.loss.rows}


if __name__ == "__main__":
    torch.save(trained(), f"{workers.rank()}.pt")
