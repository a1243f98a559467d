"""`rasteer explain`"""

import os
from collections.abc import Sequence
from typing import Any, Unpack

from rasteer.commands.generate import as_prompt
from rasteer.commands.opening import ModelOptions, check_choice, check_range, opened
from rasteer.commands.preparing import MATCHES
from rasteer.errors import InputError
from rasteer.patches.change import Change
from rasteer.patches.patch import Patch, as_patch
from rasteer.results.explanation import Explanation
from rasteer.tasks import Message, Row


def explain(
    model: Any,
    prompt: str | Sequence[Message],
    answer: str,
    *,
    patch: Patch | str | os.PathLike | None = None,
    against: str | None = None,
    top: int = 6,
    chat: bool = False,
    system: str | None = None,
    match: str = "text",
    max_new_tokens: int = 12,
    **options: Unpack[ModelOptions],
) -> Explanation:
    """Which heads, neurons and prompt tokens push for `answer`, and which for the model's wrong choice.

    `against` names the wrong answer in its place. `top` components are listed on each side; 0 lists every
    direct push, and every cause that was measured. A chat reply is followed past `max_new_tokens` if it takes
    that to see whether it ends.
    """
    check_choice("match", match, MATCHES)
    check_range("top", top, 0)
    check_range("max_new_tokens", max_new_tokens, 1)
    if not answer or against == "":
        raise InputError("The answer is empty." if not answer else "--against is empty.")
    row = Row(as_prompt(prompt, chat, system), answer, (against,) if against else (), where="The prompt")
    steering = None if patch is None else as_patch(patch)
    from rasteer.diagnosis.attribution import account, find_token_pair
    from rasteer.measure.examples import encode_rows

    with opened(model, options, steering) as runner:
        encoder = runner.encoder
        (example,) = encode_rows(encoder, [row], match)
        pair, fails = find_token_pair(runner, example, Change())
        if steering and not fails:
            # A row that the patch breaks is best explained where it breaks.
            broken, breaks = find_token_pair(runner, example, steering.change)
            pair = broken if breaks else pair
        settings = pair, top, match, max_new_tokens
        return Explanation(
            model=runner.name,
            prompt=encoder.render(row.prompt),
            answer=answer,
            prefix=encoder.continuation(example.context, example.answer.tokens[: pair.position]),
            right_token=encoder.pieces[pair.right],
            wrong_token=encoder.pieces[pair.wrong],
            before=account(runner, example, Change(), *settings),
            after=account(runner, example, steering.change, *settings) if steering else None,
        )
