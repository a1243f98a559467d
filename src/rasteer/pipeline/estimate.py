"""How long a repair will take, from the tokens that it must run and the time that one takes here."""

from statistics import mean

from rasteer.config.commands import RepairConfig
from rasteer.config.methods import AdaptConfig
from rasteer.config.selection import SELECTION
from rasteer.measure.examples import Example
from rasteer.measure.traffic.prompts import with_request
from rasteer.measure.traffic.sampling import TrafficSample
from rasteer.model.chat.encoding import shared_length
from rasteer.model.execution.runner import Runner
from rasteer.scoring.by_rule import ByRule

# In forward passes over a token: a training pass, and writing it.
_TRAINED, _WRITTEN = 2.4, 1.6
# Guard text is written, read with gradients and measured on, and its prompts are as long again.
_PER_GUARD_TOKEN = 8


def estimated_seconds(
    runner: Runner, splits: dict[str, list[Example]], sample: TrafficSample | None, config: RepairConfig
) -> float:
    """From an empty cache. It cannot know how soon the rows are learnt, so it may be off by half."""
    adapt, rows = AdaptConfig.of(config), [example for split in splits.values() for example in split]
    shared = _shared_tokens(runner, rows)
    length = mean(len(example.context) - shared + _reply_tokens(example) for example in rows)
    learnt = len(splits["train"]) + len(splits["dev"])
    if rows[0].has_rule:
        # The last layer's steps run no model. Its cost is the failures' replies, again in each round.
        steps, step_rows = 1, learnt
    elif sample:
        correcting = adapt.correcting
        steps = config.steps or correcting.least_steps
        step_rows = (
            correcting.failures + correcting.near_rows + correcting.whole_rows + correcting.everyday_passages
        )
    else:
        steps = config.steps or 4 * adapt.least_steps_for(learnt) // 3
        step_rows = adapt.rows + adapt.guard_passages
    trainings = 2 if not sample and SELECTION.fewest_errors <= learnt < config.cross_validate_below else 1
    tokens = _TRAINED * trainings * steps * (2 * shared + step_rows * length)
    tokens += _PER_GUARD_TOKEN * config.guard_tokens + 3 * _WRITTEN * len(rows) * length
    tokens += (_WRITTEN + _TRAINED) * len(sample.rows) * length if sample else 0
    return tokens * runner.seconds_per_token()


def _shared_tokens(runner: Runner, rows: list[Example]) -> int:
    """A lone chat shares all that comes before its request with its traffic, and with its own variations."""
    contexts = [example.context for example in rows]
    if len(rows) == 1 and rows[0].is_whole_reply:
        contexts.append(runner.encoder.prompt_tokens(with_request(rows[0].row.prompt, "?")))
    return shared_length(*contexts) if len(contexts) > 1 else 0


def _reply_tokens(example: Example) -> int:
    scorer = example.scorer
    return scorer.max_new_tokens // 3 if isinstance(scorer, ByRule) else len(example.answer.tokens)
