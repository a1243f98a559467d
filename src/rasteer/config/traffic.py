"""The options of `--traffic`, and its tuned constants with the reason for each."""

from typing import Any

from rasteer.config.base import Config, option


class TrafficOptions(Config):
    traffic: Any = option(
        None, "A log of the model's usual prompts, whose replies must stay as they are.", metavar="LOG"
    )
    max_changed: float = option(
        0.05,
        "The share of replies that may be broken, or changed and not judged, at 95% confidence.",
        ge=0,
        le=1,
    )


class NewTaskOptions(Config):
    new_task: bool = option(
        False, "The model does not do this job yet, so --traffic holds only its other jobs."
    )


class TrafficConfig(Config):
    held_out_share: float = 0.3
    # The held-out sample is so large that this many of its replies would be broken at the `--max-changed`
    # limit. The bound then passes with 12 broken. Other system prompts together get half as many prompts.
    expected_at_limit: int = 20
    held_out_rows: tuple[int, int] = (300, 5000)
    guard_rows: int = 192
    # Answers are carried over to the guard, so a task with more rows gets a larger one.
    guard_rows_each: int = 12
    most_guard_rows: int = 768
    # Under other system prompts a patch does little, so fewer rows guard them.
    other_guard_rows: int = 96
    # A large log adds to each part this many of the prompts that share most words with the failures.
    nearest_rows: int = 96
    # A word that sets the bug off may occur in another job too. This many such prompts are guarded closely.
    other_nearest_rows: int = 8
    # Further system prompts are pooled, and so are those with fewer held-out rows than `fewest_system_rows`.
    most_systems: int = 16
    fewest_system_rows: int = 5
    # A number may change the reply, so this many near-copies of a prompt are answered. They count as one.
    variants: int = 3
    # A chat reply is guarded for this many tokens, or for as many as the failures' answers have.
    reply_tokens: int = 128
    # A held-out one is read on to its end, for up to this many.
    reply_limit: int = 512

    # After a fix that asks a question, so many next turns are held, and as many others are tried.
    follow_ups: int = 36
    follow_up_tokens: int = 48

    # Rounding moves a lead by up to this many epsilons of the dtype, times the top logit's height.
    rounding: float = 3.0
    # Replies are of one kind if at least `fewest_openings` prompts get the same first few words.
    opening_words: int = 4
    fewest_openings: int = 5
    # A kind with fewer held-out prompts than this is also tried on guard prompts.
    rows_of_a_kind: int = 10
    shown_changes: int = 12


class PredictionConfig(Config):
    """Of the regression that predicts wrong replies. Its targets are 1 for wrong and -1 for right."""

    # A request's features are its mean hidden states at these depths. They find structural bugs, such as a
    # request that is taken back, where word weights and sentence encoders find half as many.
    depths: tuple[float, ...] = (0.2, 0.4)
    request_tokens: int = 64
    # A reply's are its mean last hidden states, which show that the model made something up.
    reply_tokens: int = 32
    request_share: float = 0.4
    offset: float = 0.1
    sign_weight: float = 0.05
    prior: float = -0.6
    # What a sign of error, an unsure first token and an unsure token anywhere add to that, before any answer.
    sign_priors: tuple[float, ...] = (0.4, 0.1, 0.1)
    # The variance of an answer, of an answer in the search for neighbours, and of a reply that has none.
    noise: float = 0.1
    search_noise: float = 0.3
    unanswered_noise: float = 3.0

    # Fewer logged replies than this have no spread to compare by.
    fewest_rows: int = 10
    # A reply is corrected above this score. At 0, a search of 15 questions would correct 7 right replies.
    taught_above: float = 0.25
    # With no right answer, at most this share of a kind of reply may go unguarded.
    most_of_a_kind: float = 0.25
    # Failures show a bug's kind if a quarter of them are at least this like the others.
    alike_above: float = 0.3


TRAFFIC, PREDICTION = TrafficConfig(), PredictionConfig()
