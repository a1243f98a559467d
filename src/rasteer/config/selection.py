"""The options of regression suites, and the tuned constants of selection, the verdict and `auto`."""

from rasteer.config.base import Config, Names, option


class SuiteOptions(Config):
    drop_rows: Names = option(
        (),
        "With --patch: drop an earlier task's regression suite, or the numbered rows. Repeat it for more.",
        metavar="TASK[:ROW,ROW]",
    )


class SelectionConfig(Config):
    # A patch may use this share of the budget on the text it is chosen by, so that it holds on other text.
    headroom: float = 0.75
    # An estimated KL may be this far over the allowance and still prove to be within it.
    estimate_slack: float = 1.25
    # New verdict texts to try, each after the last has made us weaken the patch.
    attempts: int = 3

    # Successive halving: the rows of its two rounds, and how many candidates reach the second.
    first_round: int = 48
    second_round: int = 96
    second_round_places: int = 12
    # With this few candidates, the first round alone picks the leader.
    few_candidates: int = 6
    # How many of lower KL than the leader may be scored on every row.
    cheaper_finalists: int = 2
    # Each is first tried on this many of the leader's closest calls.
    hardest_rows: int = 48

    folds: int = 4
    # A costly method gets fewer folds, so that the first is large enough to show a repair by itself.
    costly_folds: int = 3
    # A costly method is tested after each of its first folds, with this share of alpha. The last test gets
    # what is left, so that the looks together are no more often wrong than one.
    interim_looks: int = 2
    interim_alpha_share: float = 0.25
    # Every candidate makes the test stricter, and fewer dev errors than this cannot tell them apart anyway.
    errors_to_choose_by: int = 30
    # Fewer errors than this say little about the model, and much about luck.
    fewest_errors: int = 12
    # A group is sacrificed only if it loses this many rows: among many small groups, some lose two by chance.
    fewest_rows_lost: int = 3
    # A significant fall of more than this share of a group's rows is a sacrifice, if it ends below average.
    largest_group_loss: float = 0.2
    # The share of one kind of reply that may be broken, where --max-changed is lower.
    largest_kind_loss: float = 0.1
    # A patch that gets this share of its train rows right was not held back by the KL budget.
    learnt_share: float = 0.9
    # Near-copies are one cluster if this share of them have one answer: a few labels may be wrong.
    one_answer_share: float = 0.9
    # A word that only one prompt has is taken for a name, if the turn has this many common words for each.
    common_words_per_slot: int = 4

    # Where a task has several system prompts, the log must have this many held-out prompts under each.
    fewest_job_rows: int = 20
    # Under a rule, the limits for review and for no repair, as shares of the replies' variety before.
    least_variety: tuple[float, float] = (0.8, 0.5)
    # Beside traffic, a task with fewer rows than this is trained on whole, and the log proves the patch.
    split_beside_traffic: int = 400
    # The largest KL of each degree. At 0.07, a small model has been seen to forget plain facts.
    negligible_kl: float = 0.002
    slight_kl: float = 0.01
    marked_kl: float = 0.05


class AutoConfig(Config):
    probe_rows: int = 32
    # How far gains lift a failing row within the default budget, in logits summed over its tokens.
    reach: float = 5.0
    # An update is tried too unless gains remove this share of the errors. On whole replies one mostly does.
    sufficient_for_replies: float = 0.95
    # Gains that removed half of the dev errors in real code removed far fewer in another library.
    sufficient_for_text: float = 0.75


SELECTION, AUTO = SelectionConfig(), AutoConfig()
