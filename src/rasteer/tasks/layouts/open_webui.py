"""Open WebUI's exports of chats and of feedback. A chat is a tree, since a reply can be regenerated."""

from collections.abc import Mapping

from rasteer.tasks.fields import Fields, Keys, has, without
from rasteer.tasks.notes import SkippedRowError


def chat(fields: Fields) -> Fields:
    keys = Keys(fields)
    exported = Keys(keys.at("snapshot.chat.chat", "chat") or fields)
    has_tree = isinstance(exported.at("history.messages"), Mapping)
    if not has_tree and (exported.mapping is fields or not exported.is_given("messages")):
        return fields
    turns = _path(exported, keys.at("meta.message_id") or exported.at("history.current_id"))
    if has(fields, "messages") and exported.mapping is not fields:
        turns = []
    turns = turns or fields.get("messages") or exported.get("messages")
    if not turns:
        raise SkippedRowError("with no messages")
    if isinstance(turns, list) and any(Keys(turn).get("files", "sources") for turn in turns):
        raise SkippedRowError("with attached files or search results, whose text the export lacks")
    if "snapshot" in keys:
        fields = fields | {"feedback": keys.at("data.rating")}
    system = {} if has(fields, "system") else {"system": exported.at("params.system", "system")}
    return fields | system | {"messages": turns, "is_log": True}


def branches(keys: Keys) -> list[object] | None:
    """A chat as it is shown, and then each rated reply that a regeneration has hidden."""
    exported = Keys(keys.get("chat"))
    tree = exported.at("history.messages")
    if not isinstance(tree, Mapping):
        return None
    current = _path(exported, exported.at("history.current_id"))
    shown = set(map(id, current))
    rated = (name for name, turn in tree.items() if Keys(turn).at("annotation.rating"))
    hidden = [name for name in rated if id(tree[name]) not in shown]
    bare, chats = without(dict(exported.mapping), "history"), []
    for name in hidden if shown else ():
        *earlier, reply = _path(exported, name)
        messages = [*(without(dict(turn), "annotation") for turn in earlier), reply]
        chats.append({**keys.mapping, "chat": bare | {"messages": messages}})
    # With its messages named, the chat is no longer taken for a bundle.
    return [{**keys.mapping, "messages": current}, *chats] if chats else None


def _path(exported: Keys, last_id: object) -> list[Mapping[str, object]]:
    """The turns from the tree's root down to the one with this id."""
    tree = exported.at("history.messages")
    unvisited = dict(tree) if isinstance(tree, Mapping) else {}
    turns = []
    while isinstance(turn := unvisited.pop(str(last_id), None), Mapping):
        turns.append(turn)
        last_id = Keys(turn).get("parent_id")
    return turns[::-1]
