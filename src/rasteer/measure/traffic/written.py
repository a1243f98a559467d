"""Where there is no log: prompts that a chat model writes itself, under the task's own system prompt."""

from collections.abc import Sequence

from rasteer.measure.traffic.prompts import request, with_request
from rasteer.model.chat.template import MARK
from rasteer.model.execution.generation import generate_tokens
from rasteer.model.execution.runner import Runner
from rasteer.storage import cached_json
from rasteer.tasks import Prompt

_PROMPTS, _TOKENS = 32, 16


def written_prompts(runner: Runner, task: Sequence[Prompt], seed: int) -> list[tuple[Prompt, str]]:
    """Each continues the first word of a task's request, so that the model writes as its users do."""
    chats = [prompt for prompt in task if prompt.wants_whole_reply and request(prompt).strip()]
    if not chats:
        return []
    encoder, asked = runner.encoder, [chats[index % len(chats)] for index in range(_PROMPTS)]
    starts = [request(prompt).split()[0][:20] for prompt in asked]
    openings = [
        encoder.encode(encoder.render(with_request(prompt, MARK)).partition(MARK)[0] + start, templated=True)
        for prompt, start in zip(asked, starts, strict=True)
    ]

    def build() -> list[str]:
        written = generate_tokens(
            runner, openings, _TOKENS, temperature=1.0, seed=seed, label="Writing prompts"
        )
        pairs = zip(openings, written, strict=True)
        return [encoder.continuation(opening, rest.tokens) for opening, rest in pairs]

    rests = cached_json("written prompts", (runner.key, openings, seed), build)
    return [
        (with_request(prompt, start + rest.partition("\n")[0]), f"written prompt {number}")
        for number, (prompt, start, rest) in enumerate(zip(asked, starts, rests, strict=True), 1)
    ]
