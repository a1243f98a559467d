"""Each method's options, and its tuned constants with the reason for each."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from rasteer.config.base import Config, option
from rasteer.config.shared import BudgetOptions, Components, RankingOptions

Sizes = tuple[Annotated[int, Field(ge=1)], ...]
Gains = tuple[Annotated[float, Field(ge=0, le=100)], ...]


class ComponentOptions(Config):
    components: Components | None = option(
        None, "What to change: by default both, but heads for rank. adapt updates their output projections."
    )


class StepOptions(Config):
    steps: int | None = option(None, "fit and adapt: the steps to take; by default chosen by the task.", ge=1)


class GridOptions(Config):
    k: Sizes | None = option(None, "rank: a number of components to try. Repeat it for more.", "--k")
    gain: Gains | None = option(None, "rank: a gain to try. Repeat it for more.")

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if self.gain and set(self.gain) == {1}:
            raise ValueError("A gain of 1 changes nothing. Give another.")
        return self

    # The grid of Rai et al. (2025).
    @property
    def sizes(self) -> tuple[int, ...]:
        return self.k or (5, 10, 20, 30, 40, 50, 60)

    @property
    def gains(self) -> tuple[float, ...]:
        return self.gain or (1.1, 1.2, 1.3, 1.4, 1.5, 1.6, 1.7, 1.8, 1.9, 2.0)


class RankConfig(GridOptions, RankingOptions, ComponentOptions):
    pass


class FitOptions(StepOptions, ComponentOptions):
    size: int = option(1024, "fit: the most gains in the patch.", ge=1, le=8192)
    margin: float | None = option(
        None, "fit: the right token's lead, in logits; 0.6, or more for few or varied rows.", ge=0
    )
    max_gain: float = option(5.0, "fit: the largest gain.", ge=1, le=100)


class SamplerConfig(Config):
    """Which rows each step of `fit` looks at."""

    # Close calls come back for this share of a step, so that a rare kind of row is not forgotten ...
    replay_share: float = 0.2
    # ... after this many steps, when their gradients have gone stale.
    replay_after: int = 4


class FitConfig(FitOptions):
    # The most that d'Hd/2 may be. With the damping that is about three times the KL, so it suits the
    # default budget.
    trust_region: float = 0.02
    # One batch on a CPU, and enough rows for each group to have some.
    rows: int = 32
    # A step reuses the gradients of this many earlier ones, which cost nothing more ...
    memory: int = 10
    # ... but fade by this factor with each step, as they go stale.
    fading: float = 0.85
    # Each step starts from this share of the patch, so that what no row needs any more dies away.
    shrinkage: float = 0.6
    # The rows' total hinge weight, as a multiple of the trust region: they may pull well past its edge.
    hinge_weight: float = 6.0
    # The target margin in logits, which covers the scatter among rows of one template twice over.
    least_margin: float = 0.6
    # The hinge is quadratic for this many logits, which keeps the dual problem well conditioned.
    smoothing: float = 0.3
    # A row that lags this many logits behind most others may be mislabelled, and gets half the weight ...
    doubtful_lag: float = 1.0
    # ... but never less than this, since it may also be a true, hard failure.
    least_weight: float = 0.12
    # Margins scatter by this much within one template. Rows that scatter more get a wider margin ...
    template_spread: float = 0.4
    # ... up to this many times as wide, beyond which no gains within a usual budget reach it.
    widest: float = 6.0
    # Undamped, combinations that happen to cancel on the guard text look free ...
    diagonal_damping: float = 3.0
    # ... and so do components that are silent there. This is in units of the median neuron's information.
    floor_damping: float = 2.0
    # The user's kept text is short, so each of its tokens still counts for more than one of ours.
    keep_weight: float = 0.5
    # Some change next to the task is the point of the patch, so that text is guarded lightly.
    neighbourhood_weight: float = 0.1
    # Weaker variants cost less KL, and a stronger one catches a fit that stopped short.
    strengths: tuple[float, ...] = (0.8, 0.9, 1.1)
    sampler: SamplerConfig = SamplerConfig()


class AdaptOptions(StepOptions, ComponentOptions):
    rank: int = option(
        8,
        "adapt: an update's largest rank. Left at 8, it is 4 beside traffic and 16 or 4 under a rule.",
        ge=1,
        le=256,
    )


class TrainerConfig(Config):
    """What `adapt`'s trainer needs. The defaults teach a task from labelled rows."""

    rank: int = AdaptOptions().rank
    # The backward pass stops at the lowest layer that is trained, and an update below this gains nothing.
    frozen_share: float = 0.1
    # The random start of the down and up factors. It does harm and no good, so it is no larger than one step.
    noise: tuple[float, float] = (0.01, 0.0)
    # It multiplies the update. A hard task then ends near the usual KL budget.
    radius: float = 7.6
    learning_rate: float = 0.012
    betas: tuple[float, float] = (0.8, 0.98)
    # On both factors, so it penalises the nuclear norm: what no row needs dies away, and the rank falls.
    weight_decay: float = 1.5

    # Each step raises this many rows. They are drawn by their last loss, which counts up to `hard_loss`.
    rows: int = 8
    hard_loss: float = 0.5
    # The share of a request's words that are dropped at each draw.
    dropped_words: float = 0.0
    # The measured KL catches what the Fisher matrix misses: harm that adds up over sites and positions.
    guard_passages: int = 2
    kl_weight: float = 21.0
    # At these shares of the run, KL is measured on held-out text, to keep the update within the budget.
    kl_checks: tuple[float, ...] = (0.5, 0.8)

    # The learning rate starts to fall once this share of the rows is right ...
    learnt: float = 0.85
    # ... within these bounds on the run's steps. Many rows raise both, to between `epochs` and twice that.
    steps: tuple[int, int] = (24, 80)
    epochs: float = 2.5


class TeachingConfig(TrainerConfig):
    # Choosing among a few answers needs no word-by-word copying, and less capacity. Such a task leaves more
    # layers alone, and decays faster: that halves its KL. Its answers each recur this often, on average.
    closed_set_repeats: int = 3
    closed_set: dict[str, float] = {"frozen_share": 1 / 3, "weight_decay": 2.5}  # noqa: RUF012
    # So few rows are each seen four times or more, and would be learnt by heart. They lose some words at
    # each draw, after which fewer of them can be right.
    few_rows: int = 80
    small_closed_set: dict[str, float] = {"dropped_words": 0.2, "learnt": 0.75}  # noqa: RUF012
    neighbourhood_weight: float = 0.1

    # An earlier update that uses more than this share of the allowance is trained too, on rows of its own
    # tasks, so that they share the budget. Left as it is, it would starve each later repair.
    revised_above: float = 0.25
    replayed_rows_each: int = 4
    most_replayed_rows: int = 12


class CorrectionConfig(TrainerConfig):
    """Beside traffic, where most of what the model does is right."""

    rank: int = 4
    frozen_share: float = 0.2
    # The down factor starts at zero, so that it only ever holds directions that some row asked for.
    noise: tuple[float, float] = (0.0, 0.03)
    # With the learning rate, this makes a failure right in about five steps.
    radius: float = 15.0
    learning_rate: float = 0.01
    # With more momentum the update overshoots, since a token that is raised enough does not pull back.
    betas: tuple[float, float] = (0.5, 0.98)
    weight_decay: float = 3.0
    hard_loss: float = 2.0
    guard_passages: int = 1
    kl_weight: float = 32.0
    kl_checks: tuple[float, ...] = ()
    learnt: float = 0.75
    steps: tuple[int, int] = (32, 64)

    # Inputs are whitened by random replies, and by those of a larger sample that have most close calls ...
    typical_rows: int = 64
    close_rows: int = 32
    searched_rows: int = 192
    # ... and at these weights by other system prompts, and by every second passage of everyday text.
    other_whitening: float = 0.3
    everyday_whitening: float = 0.6

    # A reply's first wrong token is raised to these log-odds, since new failures move less ...
    raised_odds: float = 5.0
    # ... and its later ones to these.
    later_odds: float = 2.0
    # A failure that is like no other need only be right, and counts less.
    isolated_odds: float = 1.0
    isolated_weight: float = 0.3
    # A right token above these log-odds may move, as long as it stays above them.
    sure_odds: float = 5.0
    # The loss is linear beyond this many logits, so that small drifts count, which flip close calls.
    slack: float = 0.25

    # The replies that each step holds: those like the failures, and whole ones with close calls.
    near_rows: int = 10
    whole_rows: int = 6
    whole_tokens: int = 128
    held_weight: float = 0.2
    # Each step also holds a reply of another job whose prompt has the failures' words, at this share of that
    # weight. Without it, one rewards patch in four ruins a quarter of the requests to rate a book in points.
    alike_share: float = 0.25
    # The reply that is least like the failures starts out this many times less likely to be drawn.
    likeness_decay: float = 7.0
    # With so few of the failures learnt, the look-alikes that were held are taken for cases of the bug.
    contradicted: float = 0.5

    # Fewer failures than this mark out a bug only roughly, so they are varied, and its neighbours need a
    # firmer hold. On dev rows of no-tool, 6% of the right calls then break, in place of 9%.
    few_failures: int = 48
    beside_few_failures: dict[str, float] = {  # noqa: RUF012
        "sure_odds": 9.0,
        "raised_odds": 4.5,
        "isolated_weight": 0.2,
        "dropped_words": 0.12,
        # Varied failures move everyday text more. Without these, rewards passes the KL budget, and weakening
        # it leaves 72% of dev rows fixed, in place of 91%.
        "guard_passages": 3,
        "kl_weight": 96.0,
    }
    moved_share: float = 0.4
    # A made-up failure has the strongest rivals that the traffic offers, and need only be right.
    moved_odds: float = 1.0
    # One that keeps the traffic row's own reply has no such rival.
    copied_odds: float = 3.0
    # A failure was distracted if the model is this sure of the answer, given only an end of the request ...
    undistracted_odds: float = 2.0
    # ... that is at least this share of it.
    least_request_share: float = 0.3

    # A rule's edits are decided late in the model, and an update low down would reword what follows them.
    # Each mended reply holds its own other tokens, so fewer rows guard a step.
    under_a_rule: dict[str, float] = {  # noqa: RUF012
        "frozen_share": 0.4,
        "near_rows": 3,
        "epochs": 2.0,
        "guard_passages": guard_passages,
        "kl_weight": kl_weight,
    }
    # A later round's share of the steps and of the learning rate.
    later_share: float = 0.6


class RoundsConfig(Config):
    """Under a rule, replies are mended, learnt and written again."""

    rounds: int = 3
    # If the last layer leaves more than this share of the train failures, a deep update is tried as well.
    deep_above: float = 0.25


class LastLayerConfig(Config):
    """`adapt` under a rule, in the last layer alone."""

    rank: int = 16
    steps: int = 150
    learning_rate: float = 0.06
    # The random start of the up factor.
    noise: float = 0.3
    weight_decay: float = 3.0
    # As shares of the mean eigenvalue. A few thousand positions would overfit inputs that were damped less.
    input_damping: float = 1.0
    output_damping: float = 0.1

    lifted_odds: float = 3.0
    # A reply with more edited tokens was mostly rewritten, and counts only as much as one with this many.
    most_edits: int = 7
    # The weight of a position where a reply makes an edit's choice unaided.
    unaided_weight: float = 0.3
    # Weights for a choice between two tokens that no edit writes or replaces. More keeps more replies the
    # same and fixes fewer, so the first is taken under which this share of mended replies is learnt.
    unrelated_weights: tuple[float, ...] = (30.0, 10.0)
    learnt: float = 0.8
    everyday_weight: float = 3.0
    everyday_whitening: float = 0.3

    # These bound the memory: each position's likeliest tokens, the tokens that edits write or replace, and
    # the positions of mended replies, of held ones and of everyday text.
    rivals: int = 6
    most_tokens: int = 48
    most_positions: int = 12_000


class AdaptConfig(AdaptOptions):
    # The directions of each site's inputs that are whitened one by one. The rest are nearly alike.
    sketch: int = 384
    # As a share of the mean eigenvalue. Undamped, what the guard text happens to lack looks free.
    damping: float = 0.1
    # The budget that the presets suit. Steps grow with it only while a model is still near its base.
    usual_budget: float = BudgetOptions().max_kl
    largest_budget: float = 1.0
    # To tell what a larger budget would buy: this many times the user's, or the usual one if that is larger.
    looser: float = 10.0
    # The share of the update's predicted KL that is pruned at the end, to make the patch small. Five
    # times as much halves a patch again, but costs a hard task about three points.
    pruned_share: float = 0.004
    teaching: TeachingConfig = TeachingConfig()
    correction: CorrectionConfig = CorrectionConfig()
    rounds: RoundsConfig = RoundsConfig()
    last_layer: LastLayerConfig = LastLayerConfig()
