"""The tuned constants of guard text."""

from rasteer.config.base import Config


class GuardConfig(Config):
    # Long enough for the model's own voice to take over from an opening.
    passage_tokens: int = 48
    # The verdict's KL is then known to about a tenth. Choosing needs less, and measures many candidates.
    held_out_passages: dict[str, int] = {"choose": 24, "verdict": 40}  # noqa: RUF012 (pydantic copies it)
    # Extra draws of each sampled token. They estimate the Fisher information without the unembedding.
    labels: int = 8

    # A patch moves the first tokens of a reply most, so many short chats guard better than a few long ones.
    reply_tokens: int = 16
    # A rule's edits come later in a reply, so it gets as many tokens again in replies of this length.
    long_reply_tokens: int = 64
    # The share of chats in what a chat model is fitted on. Its prose and code need guarding too.
    chat_share: float = 0.625
    # Few, since chats move more than prose, and a mean over much prose would understate that.
    passages_beside_chats: dict[str, int] = {"choose": 3, "verdict": 5}  # noqa: RUF012

    # The task's neighbourhood: this many train prompts, each continued for this many tokens.
    neighbours: int = 32
    neighbour_tokens: int = 8
    # How much of a raw prompt is guarded before its end. A long prompt would crowd out all else.
    reach: int = 24
    kept_passage_tokens: int = 128


GUARD = GuardConfig()
