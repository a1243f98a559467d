"""Other tools' layouts. A layout is one function, which leaves alone any record that it does not recognise.

Those in `_LAYOUTS` put a record into rasteer's own fields. Turns, tools and replies stay as they were logged,
for `turns` and `replies` to read. A layout may also set these fields:

- `response`: the logged reply, which is learnt unless the row gives an answer.
- `is_request`: the messages are what an API was sent, so none of them is the reply.
- `finish_reason`: why the logged reply ended, where the reply itself does not say.
- `is_log`: a last assistant turn is a whole reply, and never one to continue.
- `lists_answers`: a list of answers is known to mean that any of them is right.
- `unjudged`: why the row's reply cannot be judged. Its prompt may still serve as traffic.

Those in `_BUNDLES` give the records inside one that holds many, or None.
"""

from rasteer.tasks.fields import Columns, Fields, Keys, Records
from rasteer.tasks.layouts import apis, evals, inspect_ai, langfuse, open_webui, spans, training_sets
from rasteer.tasks.values import is_blank

_LAYOUTS = (
    *(training_sets.openai_preference, training_sets.sharegpt, training_sets.alpaca, inspect_ai.sample),
    *(langfuse.generation, spans.span, open_webui.chat, evals.label_studio, evals.bfcl, evals.xlam),
    *(apis.request, training_sets.functions, evals.promptfoo, evals.expected_answers),
)
_BUNDLES = (spans.exported_spans, apis.page, langfuse.observations, inspect_ai.samples, open_webui.branches)
_NATIVE_FIELDS = {"prompt", "messages", "tools", "answer", "distractors", "group", "split", "system", "id"}


def in_native_fields(fields: Fields) -> Fields:
    for layout in () if _is_native(fields) else _LAYOUTS:
        fields = layout(fields)
    return fields


def _is_native(fields: Fields) -> bool:
    """Looking for each layout would double the time to read a plain file."""
    has_prompt = isinstance(fields.get("messages"), list) or isinstance(fields.get("prompt"), str)
    return has_prompt and fields.keys() <= _NATIVE_FIELDS


def is_bundle(record: object) -> bool:
    return any(bundle(Keys(record)) for bundle in _BUNDLES)


def unbundled(records: Records, columns: Columns) -> Records:
    for record, where in records:
        inner = None
        if isinstance(record, dict) and not columns.finds_prompt(record):
            keys = Keys(record)
            inner = next(filter(None, (bundle(keys) for bundle in _BUNDLES)), None)
        if inner is None:
            yield record, where
        else:
            yield from unbundled(((item, f"{where}, item {n}") for n, item in enumerate(inner, 1)), columns)


def joined(records: Records) -> Records:
    """A batch's requests and responses come as two files, as do BFCL's questions and answers.

    Where the user has put both in one, the halves of each row are joined by their id.
    """
    waiting: dict[tuple[str, bool], tuple[Fields, str]] = {}
    for record, where in records:
        if not isinstance(record, dict) or (half := _half(Keys(record))) is None:
            yield record, where
        elif other := waiting.pop((half[0], not half[1]), None):
            filled = {name: value for name, value in record.items() if not is_blank(value)}
            yield other[0] | filled, where if half[1] else other[1]
        else:
            if half in waiting:
                yield waiting.pop(half)
            waiting[half] = record, where
    yield from waiting.values()


def _half(keys: Keys) -> tuple[str, bool] | None:
    """For half of a row, its id and whether it is the half that asks."""
    if row_id := keys.get("custom_id", "key"):
        asks = bool(Keys(keys.get("body", "params", "request")).mapping)
        answers = bool(Keys(keys.get("response", "result", "error")).mapping)
    elif row_id := keys.get("id"):
        asks, answers = "question" in keys and "function" in keys, "ground_truth" in keys
        answers = answers and (asks or len(keys.mapping) == 2)
    return (str(row_id), asks) if row_id and asks != answers and not keys.get("prompt", "messages") else None
