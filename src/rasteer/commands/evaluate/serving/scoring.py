"""Asking a server for every row's reply, several at once."""

import random
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from threading import Event

from rasteer.commands.evaluate.options import EvaluateConfig
from rasteer.commands.evaluate.serving.address import Address
from rasteer.commands.evaluate.serving.asking import Asker
from rasteer.commands.evaluate.serving.client import Client, RequestError, connected
from rasteer.commands.evaluate.serving.matching import ServedOutcome, score_reply
from rasteer.commands.evaluate.serving.requests import Request, make_requests
from rasteer.commands.evaluate.serving.responses import ServedReply, parse_models
from rasteer.errors import InputError, RasteerError, log
from rasteer.progress import progress
from rasteer.tasks import Row, Rule
from rasteer.tasks.rules.base import RuleError

# After this many failures in a row the server is taken to be down, and is sent no more.
_GIVE_UP_AFTER = 24
_NOT_SENT = f"not sent, after {_GIVE_UP_AFTER} failures in a row"
_NAMES_SHOWN = 10

ServedResult = ServedOutcome | RequestError


def score_served(
    address: Address, rows: Sequence[Row], config: EvaluateConfig, rule: Rule | None
) -> tuple[str | None, list[ServedResult]]:
    """The name of the model that was asked for, and each row's result. Raises if no row gets a reply."""
    requests = make_requests(rows, config, rule)
    with connected(address, config.timeout, config.retries) as client:
        asker = Asker(client, config.served_model or _only_model(client))
        try:
            results = _ask_all(asker, requests, config)
        except RuleError as error:  # It quotes the reply.
            raise RuleError(address.redacted(str(error))) from None
    scored = [result for result in results if isinstance(result, ServedOutcome)]
    for row, result in zip(rows, results, strict=True):
        if isinstance(result, RequestError) and str(result) != _NOT_SENT:
            if not scored:
                raise _as_fatal(result, f"Every request to {address.url} failed. For {row.where}")
            log.warning(
                "No reply to score for %d of %d rows, which the accuracy leaves out. For %s: %s.",
                *(len(rows) - len(scored), len(rows), row.where, result),
            )
            break
    if asker.is_ollama and not asker.reaches_native_api:
        log.warning(
            "Only Ollama's OpenAI-style API can be reached. It drops the early turns of a chat that exceeds "
            "its context, and does not say so. Check OLLAMA_CONTEXT_LENGTH."
        )
    _warn_of_near_misses(scored, config.match)
    return asker.model, results


def _as_fatal(error: RequestError, context: str) -> RasteerError:
    return (InputError if error.is_input else RasteerError)(f"{context}: {error}.")


def _only_model(client: Client) -> str | None:
    """None if the server lists no models: one that has a single model may not need its name."""
    try:
        names = client.request("models", None, parse_models)
    except RequestError as error:
        if error.status is None and error.is_input:
            raise _as_fatal(error, f"No server answers at {client.address.url}") from None
        return None
    if len(names) > 1:
        listed = client.address.redacted(", ".join(names[:_NAMES_SHOWN]))
        listed += " ..." if len(names) > _NAMES_SHOWN else ""
        raise InputError(
            f"{client.address.url} serves {len(names)} models. Choose one with --served-model: {listed}"
        )
    return names[0] if names else None


def _ask_all(asker: Asker, requests: list[Request], config: EvaluateConfig) -> list[ServedResult]:
    given_up = Event()

    def ask(index: int) -> tuple[int, ServedReply | RequestError]:
        if given_up.is_set():
            return index, RequestError(_NOT_SENT)
        try:
            return index, asker.reply(requests[index])
        except RequestError as error:
            return index, error

    # Shuffled, so that a run of failures speaks of the server, and not of one stretch of the file.
    order = random.Random(config.seed).sample(range(len(requests)), len(requests))
    results, in_a_row = {}, 0
    # Unlike an executor, this pool lets Ctrl-C end the program while a request hangs.
    with ThreadPool(config.concurrency) as pool, progress("Asking the server", len(requests)) as advance:
        for index, reply in pool.imap_unordered(ask, order):
            # Judged in this thread, since a user's rule need not be safe in several.
            results[index] = result = _judged(requests[index], reply, config.match)
            in_a_row = in_a_row + 1 if isinstance(result, RequestError) else 0
            if in_a_row == _GIVE_UP_AFTER:
                given_up.set()
            advance(1)
    return [results[index] for index in range(len(requests))]


def _judged(request: Request, reply: ServedReply | RequestError, match: str) -> ServedResult:
    if isinstance(reply, RequestError):
        return reply
    try:
        return score_reply(request.row, request.ruled, match, reply, request.body["max_tokens"])
    except RequestError as error:
        return error


def _warn_of_near_misses(scored: list[ServedOutcome], match: str) -> None:
    """Where most rows fail through how they are written or served, and not through the model."""
    spaced = unparsed = 0
    for result in (result for result in scored if result.row.answer and not result.correct(match)):
        answer, text = result.row.answer, result.reply.text
        if not isinstance(answer, str):
            unparsed += not result.reply.calls and answer["tool_calls"][0]["function"]["name"] in text
        elif result.row.prompt.messages:
            spaced += text != answer and text.strip() == answer.strip()
        else:
            spaced += not text.startswith(answer) and text.lstrip().startswith(answer.lstrip())
    silent = sum(not (result.reply.text or result.reply.calls) for result in scored)
    notes = {
        "the model ends its turn with no text. If it only thinks, turn thinking off on the server.": silent,
        "the reply differs from the answer only in the whitespace around it.": spaced,
        "the right tool is named in the reply's text, but not in its tool_calls. Turn on the server's "
        "tool-call parser.": unparsed,
    }
    for note, rows in notes.items():
        if rows > len(scored) / 2:
            log.warning("On %d of %d rows %s", rows, len(scored), note)
