"""`rasteer generate`"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rasteer.commands.interface import command
from rasteer.commands.opening import opened, patch_caveats
from rasteer.config.commands import GenerateConfig
from rasteer.errors import InputError, log
from rasteer.patches.change import Change
from rasteer.patches.patch import Patch, as_patch
from rasteer.results.generation import Generation
from rasteer.tasks import Message, Prompt, Row, Rule, load_rule
from rasteer.tasks.chat import read_messages

if TYPE_CHECKING:
    from rasteer.model.execution.runner import Runner


@command
def generate(model: Any, prompt: str | Sequence[Message], config: GenerateConfig) -> Generation:
    """Continue a prompt greedily, with or without a patch."""
    asked = as_prompt(prompt, config.chat, config.system)
    steering = None if config.patch is None else as_patch(config.patch)
    rule = None
    if config.only_if_invalid is not None:
        if steering is None:
            raise InputError("--only-if-invalid needs --patch.")
        rule = load_rule(config.only_if_invalid).for_row(Row(asked, "", where=""))
    with opened(model, config, steering) as runner:
        if rule and (plain := _write(runner, asked, None, config.max_new_tokens, rule)).valid:
            log.info("The plain output passes the rule, so the patch was not used.")
            return plain
        result = _write(runner, asked, steering, config.max_new_tokens, rule)
    if rule:
        outcome = "passes" if result.valid else "fails too"
        log.info("The plain output fails the rule; the patched one %s.", outcome)
    return result


def as_prompt(prompt: str | Sequence[Message], chat: bool, system: str | None) -> Prompt:
    if isinstance(prompt, str) and not chat:
        if system is not None:
            raise InputError("--system needs --chat.")
        return Prompt(prompt)
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if not turns or not all(isinstance(turn, dict) and "role" in turn for turn in turns):
        raise InputError('The prompt must be text, or a list of messages with "role" and "content".')
    first = [{"role": "system", "content": system}] if system else []
    return Prompt(messages=tuple(read_messages([*first, *turns])))


def _write(
    runner: "Runner", prompt: Prompt, patch: Patch | None, tokens: int, rule: Rule | None
) -> Generation:
    from rasteer.model.execution.generation import generate_tokens

    context = runner.encoder.prompt_tokens(prompt)
    if (room := runner.encoder.limit - len(context)) < tokens:
        log.warning("The model's context leaves room for only %d new tokens.", room)
    with (patch.change if patch else Change()).steer(runner)():
        written = generate_tokens(runner, [context], tokens)[0]
    text = runner.encoder.continuation(context, written.tokens)
    valid = rule.passes(prompt.opening, rule.clip(prompt.opening, text)) if rule else None
    fed, caveats = runner.encoder.render(prompt), patch_caveats(runner, patch)
    return Generation(fed, text, patch is not None, written.ended, valid, caveats)
