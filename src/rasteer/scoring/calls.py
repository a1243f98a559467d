"""An answer that calls tools, compared with the calls that a reply makes."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from rasteer.model.chat.thoughts import without_empty_thought
from rasteer.scoring.base import TokenCount
from rasteer.tasks import Message
from rasteer.tasks.calls import Tools, calls_of, content_of, normal_form, schemas_of, turn_of

# The most that a template writes around one argument.
_ARGUMENT_TOKENS = 24


@dataclass(frozen=True)
class SameCalls:
    """`text` is the answer as the model would write it, and `parse` reads such a text as a turn.

    Unless the reply must be `whole`, more calls may follow the answer's.
    """

    answer: Message
    tools: Tools
    text: str
    whole: bool
    parse: Callable[[str], Message] = field(repr=False, compare=False)

    def judge(self, text: str, ended: bool) -> bool | None:
        if not ended:
            return None if self._starts_alike(text) else False
        reply = self.parse(text)
        if not self.whole:
            reply = turn_of(content_of(reply), calls_of(reply)[: len(calls_of(self.answer))])
        return normal_form(reply, self.tools) == normal_form(self.answer, self.tools)

    def _starts_alike(self, text: str) -> bool:
        """Up to the first name or brace all spellings agree, which rules out prose at its first token."""
        first = "|".join(["[{]", *(re.escape(call.name) for call in calls_of(self.answer))])
        wanted, given = ("".join(without_empty_thought(one).split()) for one in (self.text, text))
        wanted = re.split(first, wanted, maxsplit=1)[0]
        return wanted.startswith(given.rstrip("\ufffd")[: len(wanted)])

    def room(self, tokens_in: TokenCount) -> int:
        """For the answer with indented values, and with its defaults written out."""
        schemas = [schemas_of(self.tools).get(call.name, {}) for call in calls_of(self.answer)]
        defaults = sum(json.dumps(schema).count('"default":') for schema in schemas)
        return 3 * tokens_in(self.text) + _ARGUMENT_TOKENS * (defaults + 1)

    def label(self, text: str) -> str:
        return normal_form(self.parse(text), self.tools)
