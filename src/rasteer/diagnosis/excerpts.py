"""A row's prompt and answer, short enough to show."""

from rasteer.tasks import Prompt


def own_text(prompt: Prompt) -> str:
    """What sets a prompt apart from the task's others: in a chat, the last turn that the user wrote."""
    turns = [turn for turn in prompt.messages if turn["role"] == "user"] or prompt.messages
    return str(turns[-1].get("content") or "") if turns else prompt.text


def ending(text: str, limit: int) -> str:
    return text if len(text) <= limit else "…" + text[1 - limit :]


def beginning(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"
