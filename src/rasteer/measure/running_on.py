"""When text runs on past an answer: `12` into `123` or `12.5`, or `))` into `)))`."""

import re
import unicodedata
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from torch import Tensor

    from rasteer.model.encoding import Encoder

_WORD = "a"
_MORE_NUMBER = re.compile(r"\.\d|,\d{3}")
_PERHAPS_MORE_NUMBER = re.compile(r"\.|,\d{0,2}")


class Ending(NamedTuple):
    """What may not follow an answer: a character of the same `kind`, or one of `tokens`."""

    kind: str
    tokens: tuple[int, ...] = ()


def kind_of(character: str) -> str:
    """Characters of one kind run on into each other. "" runs on into nothing."""
    if character in ("", "\n", "\r"):
        return ""
    # Marks such as accents and vowel signs belong to words; the one that ends an emoji does not.
    is_mark = unicodedata.category(character).startswith("M") and character != "\ufe0f"
    if not (character.isalnum() or character == "_" or is_mark):
        return character
    # Chinese and Japanese put no space between words, so a word's end cannot be seen.
    return "" if unicodedata.name(character, "").startswith(("CJK", "HIRAGANA", "KATAKANA")) else _WORD


def settle(answer: str, text: str, ended: bool) -> bool | None:
    """Whether generated `text` is the answer and stops there; None while more text could decide it."""
    whole = text if ended else text.rstrip("\ufffd")  # A character may be cut between two tokens.
    if not text.startswith(answer):
        return None if answer.startswith(whole) and not ended else False
    tail, kind = whole[len(answer) :], kind_of(answer[-1:])
    if not kind:
        return True
    if kind_of(tail[:1]) == kind or (answer[-1].isdigit() and _MORE_NUMBER.match(tail)):
        return False
    undecided = not tail or (answer[-1].isdigit() and _PERHAPS_MORE_NUMBER.fullmatch(tail))
    return None if undecided and not ended else True


_masks: "WeakKeyDictionary[Encoder, dict[str, Tensor]]" = WeakKeyDictionary()


def run_on_mask(encoder: "Encoder", ending: Ending, vocabulary: int) -> "Tensor":
    """[vocabulary]: the tokens that run on."""
    import torch

    known = _masks.setdefault(encoder, {})
    if ending.kind not in known:
        mask = torch.zeros(vocabulary, dtype=torch.bool)
        if ending.kind:
            mask[: encoder.size] = torch.tensor([kind_of(text[:1]) == ending.kind for text in encoder.pieces])
            mask[list(encoder.ends)] = False
        known[ending.kind] = mask
    if not ending.tokens:
        return known[ending.kind]
    return known[ending.kind].index_fill(0, torch.tensor(ending.tokens), True)
