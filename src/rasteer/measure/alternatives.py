"""Other replies that the model could have given, in its own words."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rasteer.measure.guard import Passage
from rasteer.measure.replies import WholeReply, greedy_replies
from rasteer.model.chat.encoding import Encoder, Tokens
from rasteer.model.execution.batching import Batch
from rasteer.model.execution.runner import Runner
from rasteer.patches.change import Change
from rasteer.tasks import Prompt
from rasteer.tasks.calls import Call, calls_of, schemas_of, turn_of

_RUNNERS_UP = 3


def without_call(runner: Runner, change: Change, prompt: Prompt, room: int) -> WholeReply | None:
    """What the model says if it may not start a call. None if it starts one later, or says nothing."""
    encoder, context = runner.encoder, runner.encoder.prompt_tokens(prompt)
    banned = {*encoder.ends, *(_call_opening(encoder, prompt, name)[0] for name in schemas_of(prompt.tools))}
    ((_, tokens),) = _likeliest(runner, change, [Passage((*context, 0), len(context))])
    start = tuple(token for token in tokens[0].tolist() if token not in banned)[:1]
    (reply,) = _continued(runner, change, [context], [start], room)
    return reply if _is_prose(encoder, prompt, reply.text) else None


def with_each_tool(
    runner: Runner, change: Change, prompt: Prompt, names: Sequence[str], room: int
) -> list[WholeReply]:
    """A call of each of these tools, with the arguments that the model chooses."""
    starts = [_call_opening(runner.encoder, prompt, name) for name in names]
    return _continued(runner, change, [runner.encoder.prompt_tokens(prompt)] * len(names), starts, room)


def runners_up(runner: Runner, change: Change, passage: Passage, room: int) -> list[WholeReply]:
    """The replies that part from this one where the model was least sure, likeliest first."""
    ((logits, tokens),) = _likeliest(runner, change, [passage])
    order = (logits[:, :1] - logits[:, 1:]).flatten().argsort()[:_RUNNERS_UP].tolist()
    places = [divmod(index, tokens.shape[1] - 1) for index in order]
    context, reply = passage.tokens[: passage.start], passage.tokens[passage.start :]
    starts = [(*reply[:place], int(tokens[place, 1 + rank])) for place, rank in places]
    starts = [start for start in starts if start[-1] not in runner.encoder.ends]
    return _continued(runner, change, [context] * len(starts), starts, room)


def _call_opening(encoder: Encoder, prompt: Prompt, name: str) -> Tokens:
    """What the chat template writes of a call, as far as the tool's name."""
    text = encoder.reply(prompt, turn_of("", [Call(name, {})]), f"A call of {name}").text
    return encoder.after_break(text[: text.rfind(name) + len(name)])


def _is_prose(encoder: Encoder, prompt: Prompt, text: str) -> bool:
    is_unreadable_call = any(name in text for name in schemas_of(prompt.tools)) and any(
        mark in text for mark in "{<("
    )
    return bool(text.strip()) and not calls_of(encoder.parse_reply(prompt, text)) and not is_unreadable_call


def _likeliest(runner: Runner, change: Change, passages: Sequence[Passage]) -> list[tuple[Tensor, Tensor]]:
    """For each passage, the top logits and their tokens, both [guarded tokens, rank]."""

    def work(_: list[Passage], batch: Batch) -> list[tuple[Tensor, Tensor]]:
        logits = runner.logits(batch)[:, : runner.encoder.size].nan_to_num(-torch.inf)
        top = logits.topk(min(1 + _RUNNERS_UP, logits.shape[1]))
        return [(top.values[slots].cpu(), top.indices[slots].cpu()) for slots in batch.slots]

    with change.steer(runner)(), runner.reusing_prefix((runner.key, change.id)):
        return runner.map(passages, Passage.spans, work, "Looking for other replies")


def _continued(
    runner: Runner, change: Change, contexts: Sequence[Tokens], starts: Sequence[Tokens], room: int
) -> list[WholeReply]:
    begun = [context + start for context, start in zip(contexts, starts, strict=True)]
    rests = greedy_replies(runner, change, begun, room, "Writing other replies")
    return [
        WholeReply(runner.encoder.continuation(context, start + rest.tokens), rest.ended, start + rest.tokens)
        for context, start, rest in zip(contexts, starts, rests, strict=True)
    ]
