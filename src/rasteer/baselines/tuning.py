"""The choice that people make among the settings of a baseline that has no KL budget."""

from rasteer.errors import log
from rasteer.methods.context import Candidate, Context


def dev_accuracy(context: Context, candidate: Candidate) -> float:
    outcomes = context.score(candidate, context.dev, "Tuning on dev rows")
    share = sum(outcome.correct(context.match) for outcome in outcomes) / len(outcomes)
    log.info("With %s, %.1f%% of dev rows are right.", candidate.label, 100 * share)
    return share
