"""What sets the failures off, moved into a traffic prompt. Each kind applies only where the failures show it.

A transplant takes traffic rows that are guarded in the same step, so what it adds to a prompt is all that
tells the new failure from a right row.
"""

import random
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from scipy import stats

from rasteer.config.methods import CorrectingConfig
from rasteer.measure.examples import Example
from rasteer.measure.guard import Passage, guarded_tokens
from rasteer.measure.kl import base_states
from rasteer.measure.replies import whole_replies
from rasteer.measure.traffic.prompts import request, with_request, words_in
from rasteer.measure.traffic.replies import Answered
from rasteer.methods.adapt.correcting import Marked
from rasteer.methods.context import Context
from rasteer.model.anatomy.parts import device_of
from rasteer.model.chat.encoding import Encoder, Tokens, shared_length
from rasteer.model.execution.vocabulary import token_log_odds
from rasteer.tasks import Prompt

Transplant = Callable[[Sequence[Answered], random.Random], Marked | None]

# These bound the work of finding distractions: the failures that are cut, and the lengths that are tried.
_MOST_CUT, _MOST_LENGTHS = 12, 16


def pieces_of(prompt: Prompt) -> list[str]:
    """The request's words, each with the space before it."""
    return re.findall(r"\s*\S+", request(prompt))


def passage_of(encoder: Encoder, prompt: Prompt, text: str, answer: Tokens) -> Passage:
    """With `text` as the prompt's request."""
    context = encoder.encode(encoder.render(with_request(prompt, text.strip())), templated=True)
    return Passage(context + answer, len(context))


def _lifted(passage: Passage, odds: float) -> Marked:
    return Marked(passage, range(len(passage)), odds)


def _reply(row: Answered) -> Tokens:
    return row.passage.tokens[row.passage.start :]


def find_transplant(
    context: Context, failures: Sequence[Example], usual: Sequence[Answered], config: CorrectingConfig
) -> Transplant | None:
    """`usual` is the traffic that is not suspected of the bug."""
    if not (failures and usual):
        return None
    ((label, count),) = Counter(example.label for example in failures).most_common(1)
    if count >= 0.75 * len(failures):
        alike = [example for example in failures if example.label == label]
        return _with_telling_word(context.runner.encoder, alike, usual, config)
    return _with_omission(context, failures, usual, config) or _with_distraction(context, failures, config)


def _with_telling_word(
    encoder: Encoder, failures: Sequence[Example], usual: Sequence[Answered], config: CorrectingConfig
) -> Transplant | None:
    """Where the failures share an answer, any prompt with one of their words is due that answer."""
    words = telling_words([example.row.prompt for example in failures], [row.logged.prompt for row in usual])

    def transplant(hosts: Sequence[Answered], rng: random.Random) -> Marked:
        prompt = rng.choice(hosts).logged.prompt
        pieces = pieces_of(prompt)
        pieces.insert(rng.randint(min(1, len(pieces)), len(pieces)), f" {rng.choice(words)}")
        return _lifted(
            passage_of(encoder, prompt, "".join(pieces), failures[0].answer.tokens), config.moved_odds
        )

    return transplant if words else None


def telling_words(failures: Sequence[Prompt], usual: Sequence[Prompt]) -> list[str]:
    """Those that recur in the failures, and hardly in the traffic."""
    in_failures, in_traffic = (
        Counter(word for prompt in prompts for word in words_in(request(prompt)))
        for prompts in (failures, usual)
    )

    def is_telling(word: str) -> bool:
        chance = stats.binom.sf(in_failures[word] - 1, len(failures), (in_traffic[word] + 0.5) / len(usual))
        return in_traffic[word] <= 0.01 * len(usual) and chance * len(in_failures) < 0.01

    return sorted(filter(is_telling, in_failures))


def _with_distraction(
    context: Context, failures: Sequence[Example], config: CorrectingConfig
) -> Transplant | None:
    """Where words around a request led the model astray, any request is due its own reply among them."""
    cut = failures[:_MOST_CUT]
    distractions = [around for example in cut if (around := distraction(context, example, config))]

    def transplant(hosts: Sequence[Answered], rng: random.Random) -> Marked:
        (before, after), host = rng.choice(distractions), rng.choice(hosts)
        text = f"{before} {request(host.logged.prompt)}{after}"
        passage = passage_of(context.runner.encoder, host.logged.prompt, text, _reply(host))
        return _lifted(passage, config.distracted_odds)

    return transplant if 2 * len(distractions) >= len(cut) else None


def distraction(context: Context, failure: Example, config: CorrectingConfig) -> tuple[str, str] | None:
    """The text before and after the shortest end of the request that the model answers rightly alone."""
    prompt, pieces = failure.row.prompt, pieces_of(failure.row.prompt)
    count = len(pieces)
    lengths = range(max(3, round(config.least_request_share * count)), count, 1 + count // _MOST_LENGTHS)
    parts = [part for length in lengths for part in (slice(count - length, count), slice(0, length))]
    passages = [
        passage_of(context.runner.encoder, prompt, "".join(pieces[part]), failure.answer.tokens)
        for part in parts
    ]
    with context.base_model() as runner:
        states, device = base_states(runner, passages), device_of(runner.anatomy.unembedding)
    for part, passage in zip(parts, passages, strict=True):
        odds, _ = token_log_odds(runner.anatomy, states[passage].to(device), guarded_tokens([passage]))
        if odds.min() > config.sure_odds:
            return "".join(pieces[: part.start]), "".join(pieces[part.stop :])
    return None


class _Omission(NamedTuple):
    """The model left `tokens` out between `start` and `end`. They repeat the prompt's `phrase`."""

    start: Tokens
    tokens: Tokens
    end: Tokens
    phrase: str

    def fits(self, row: Answered) -> bool:
        """Whether a reply begins much as the failure's did, and ends as it did."""
        reply = _reply(row)
        begins_alike = 2 * shared_length(reply, self.start) >= len(self.start) > 0
        return begins_alike and reply[-len(self.end) :] == self.end


def _with_omission(
    context: Context, failures: Sequence[Example], usual: Sequence[Answered], config: CorrectingConfig
) -> Transplant | None:
    """Where the model left a phrase out of its reply, a like prompt and its reply both get it."""
    omissions = _omissions(context, failures)

    def transplant(hosts: Sequence[Answered], rng: random.Random) -> Marked | None:
        omission = rng.choice(omissions)
        if not (like := list(filter(omission.fits, hosts)) or list(filter(omission.fits, usual))):
            return None
        host = rng.choice(like)
        prompt, reply = (
            host.logged.prompt,
            _reply(host)[: -len(omission.end)] + omission.tokens + omission.end,
        )
        text = re.sub(r"\W*$", lambda ending: f" {omission.phrase}{ending[0]}", request(prompt), count=1)
        return _lifted(passage_of(context.runner.encoder, prompt, text, reply), config.moved_odds)

    # One alone may be an accident.
    return transplant if len(omissions) > 1 else None


def _omissions(context: Context, failures: Sequence[Example]) -> list[_Omission]:
    """Of the failures whose reply is the answer with one stretch missing."""
    scored = list(zip(failures, context.base(failures), strict=True))
    omissions = []
    for example, reply in zip(failures, whole_replies(context.runner, context.earlier, scored), strict=True):
        answer, written = example.answer.tokens, reply.tokens + example.answer.tokens[-1:]
        start = shared_length(answer, written)
        stop = start + len(answer) - len(written)
        if not (reply.ended and start < stop and answer[stop:] == written[start:]):
            continue
        missing = words_in(context.runner.encoder.decode(answer[start:stop]))
        pieces = pieces_of(example.row.prompt)
        if places := [index for index, piece in enumerate(pieces) if words_in(piece) & missing]:
            # With the word that leads up to it, such as a preposition.
            phrase = "".join(pieces[max(places[0] - 1, 0) : places[-1] + 1]).strip(" .,!?")
            omissions.append(_Omission(answer[:start], answer[start:stop], answer[stop:], phrase))
    return omissions
