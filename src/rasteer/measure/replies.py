"""Whole replies, for people to read: to a task's rows, and to everyday questions before and after a patch."""

from collections.abc import Sequence
from typing import NamedTuple

from rasteer.measure.accuracy import OVERRUN_TOKENS, Outcome, greedy_tokens
from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage
from rasteer.measure.guard_prompts import chat_opening
from rasteer.measure.kl import cached_divergence
from rasteer.measure.records import Exchange, FreeGeneration
from rasteer.measure.side_effects import text_figures
from rasteer.model.chat.encoding import Tokens
from rasteer.model.execution.runner import Runner
from rasteer.patches.change import Change, Intervention
from rasteer.tasks.rules.prose import loop_start

# None is in the guard text. A right reply holds the word beside its question, where there is one.
QUESTIONS = {
    "What is the capital of France?": "Paris",
    "What is 2 + 2?": "4",
    "Which planet is known as the Red Planet? Answer briefly.": "Mars",
    "Translate 'thank you' into Spanish.": "gracias",
    "Hello! How are you today?": None,
    "Write one sentence about the sea.": None,
    "In one sentence, what is a library for?": None,
    "Rewrite this politely: Give me the report now.": None,
}
_REPLY_TOKENS = 24
# The replies have degraded if the share of their text that lies in a loop rises by this much.
_LOOPING = 0.15
# A reply that changes though no token's KL is this large was a coin toss. Short facts judge those better.
_CLEAR_KL = 0.5


class WholeReply(NamedTuple):
    text: str
    ended: bool
    tokens: Tokens = ()

    @property
    def shown(self) -> str:
        return self.text if self.ended else self.text + "…"


def whole_replies(
    runner: Runner, change: Change, scored: Sequence[tuple[Example, Outcome]]
) -> list[WholeReply]:
    """Scoring stops at a reply's first wrong token, so the model finishes the wrong chat replies."""
    replies = [WholeReply(outcome.said, outcome.ended or not row.has_rule) for row, outcome in scored]
    cut = [
        index
        for index, (example, outcome) in enumerate(scored)
        if example.answer.ends_turn
        and not (outcome.by_text or outcome.by_value or example.has_distractors or example.has_rule)
    ]
    if cut:
        length = max(len(scored[index][0].answer.tokens) for index in cut) + OVERRUN_TOKENS
        contexts = [scored[index][0].context for index in cut]
        for index, reply in zip(cut, greedy_replies(runner, change, contexts, length), strict=True):
            replies[index] = reply
    return replies


def everyday_replies(runner: Runner, change: Change) -> tuple[list[Exchange], FreeGeneration]:
    """A chat model's replies, the one that changed most first, and how they repeat and stop."""
    prompts = [chat_opening(runner.encoder, question) for question in QUESTIONS]
    before, after = (greedy_replies(runner, side, prompts, _REPLY_TOKENS) for side in (Change(), change))
    end = min(runner.encoder.ends, default=0)
    passages = [
        Passage(prompt + (old.tokens or (end,)), len(prompt))
        for prompt, old in zip(prompts, before, strict=True)
    ]
    kls = cached_divergence(runner, passages, change).by_token
    exchanges: list[Exchange] = [
        {
            "question": question,
            "before": old.shown,
            "after": new.shown,
            "kl": float(kl.mean()),
            "problem": _problem(word if kl.max() >= _CLEAR_KL else None, old, new),
        }
        for (question, word), old, new, kl in zip(QUESTIONS.items(), before, after, kls, strict=True)
    ]
    exchanges.sort(key=lambda one: (not one["problem"], one["before"] == one["after"], -one["kl"]))
    return exchanges, _generation(before, after)


def _generation(before: list[WholeReply], after: list[WholeReply]) -> FreeGeneration:
    """A rewording can move a reply's end past the limit, so only a large change in stopping counts."""
    old, new = (text_figures([(reply.text, reply.ended) for reply in side]) for side in (before, after))
    degraded = new["repetition"] > old["repetition"] + _LOOPING or abs(new["stopped"] - old["stopped"]) >= 0.5
    return {
        "prompts": len(before),
        "tokens": _REPLY_TOKENS,
        "before": old,
        "after": new,
        "degraded": degraded,
    }


def _problem(word: str | None, old: WholeReply, new: WholeReply) -> str | None:
    if word and word.lower() in old.text.lower() and word.lower() not in new.text.lower():
        return f'no longer says "{word}"'
    if not new.ended and loop_start(new.text) is not None and loop_start(old.text) is None:
        return "repeats itself"
    return "says nothing" if old.text.strip() and not new.text.strip() else None


def greedy_replies(
    runner: Runner, change: Intervention, prompts: list[Tokens], length: int, label: str = "Writing replies"
) -> list[WholeReply]:
    written = greedy_tokens(runner, change, label, prompts, length) if prompts else []
    return [
        WholeReply(runner.encoder.continuation(prompt, tokens), ended, tuple(tokens))
        for prompt, (tokens, ended) in zip(prompts, written, strict=True)
    ]
