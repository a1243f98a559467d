"""`rasteer explain`"""

from collections.abc import Sequence
from typing import Any

from rasteer.commands.generate import as_prompt
from rasteer.commands.interface import command
from rasteer.commands.opening import opened
from rasteer.config.commands import ExplainConfig
from rasteer.errors import InputError
from rasteer.patches.change import Change
from rasteer.patches.patch import as_patch
from rasteer.results.explanation import Explanation
from rasteer.tasks import Message, Row


@command
def explain(model: Any, prompt: str | Sequence[Message], answer: str, config: ExplainConfig) -> Explanation:
    """Show which heads, neurons and prompt tokens push for the right answer, and which for the wrong one."""
    if not answer or config.against == "":
        raise InputError("The answer is empty." if not answer else "--against is empty.")
    rivals = (config.against,) if config.against else ()
    row = Row(as_prompt(prompt, config.chat, config.system), answer, rivals, where="The prompt")
    steering = None if config.patch is None else as_patch(config.patch)
    from rasteer.diagnosis.causal.attribution import explain_row, find_token_pair
    from rasteer.measure.examples import encode_rows

    with opened(model, config, steering) as runner:
        encoder = runner.encoder
        (example,) = encode_rows(encoder, [row], config.match)
        pair, fails = find_token_pair(runner, example, Change())
        if steering and not fails:
            # A row that the patch breaks is best explained where it breaks.
            broken, breaks = find_token_pair(runner, example, steering.change)
            pair = broken if breaks else pair
        settings = pair, config.top, config.match, config.max_new_tokens
        return Explanation(
            model=runner.name,
            prompt=encoder.render(row.prompt),
            answer=answer,
            prefix=encoder.continuation(example.context, example.answer.tokens[: pair.position]),
            right_token=encoder.pieces[pair.right],
            wrong_token=encoder.pieces[pair.wrong],
            before=explain_row(runner, example, Change(), *settings),
            after=explain_row(runner, example, steering.change, *settings) if steering else None,
        )
