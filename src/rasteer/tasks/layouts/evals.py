"""The layouts of test sets and labelling tools: promptfoo, BFCL, xLAM, Label Studio and OpenAI's evals."""

import json
import re
from collections.abc import Mapping

from rasteer.errors import InputError
from rasteer.tasks.fields import ANSWER_FIELDS, EXPECTED_FIELDS, Fields, Keys, has, has_prompt, without
from rasteer.tasks.rules.choosing import load_rule
from rasteer.tasks.turns import read_turns
from rasteer.tasks.values import as_data, as_text, brief, decoded

# promptfoo reads a cell that starts with one of these as an assertion, and any other as `equals`.
_ASSERTION = re.compile(
    r"(?P<type>(not-)?(equals|i?contains(-[a-z]+)?|starts-with|regex|is-[a-z-]+|javascript|python|ruby|fn|eval"
    r"|webhook|similar(:(cosine|dot|euclidean))?|grade|[a-z]+-rubric|g-eval|factuality|model-graded-[a-z]+|pi"
    r"|answer-relevance|(context|conversation)-[a-z]+|classifier|moderation|guardrails|select-best|max-score"
    r"|cost|latency|perplexity(-score)?|levenshtein|rouge-n|bleu|gleu|meteor|finish-reason|word-count"
    r"|tool-call-f1|trace-[a-z-]+|trajectory|file(?=://)))(\([\d.]+\))?(:(?P<value>.*))?",
    re.DOTALL,
)
_SAME_RULES = ("equals", "contains", "icontains", "starts-with", "regex", "contains-any", "icontains-any")


def promptfoo(fields: Fields) -> Fields:
    """`equals` gives the answer, and other assertions become rules."""
    names = [name for name in fields if name.startswith("__expected")]
    cells = [as_text(fields[name], name) for name in names if has(fields, name)]
    listed = decoded(fields.get("assert"))
    assertions = [_assertion_in(cell) for cell in cells if cell.strip()]
    for keys in map(Keys, listed if isinstance(listed, list) else ()):
        assertions.append((str(keys.get("type")), keys.get("value")))
    if isinstance(fields.get("prompt"), str) and has(fields, "__prefix", "__suffix"):
        parts = [name for name in ("__prefix", "prompt", "__suffix") if has(fields, name)]
        fields = fields | {"prompt": "".join(as_text(fields[name], name) for name in parts)}
    if not assertions:
        return fields
    # --column answer=__expected has copied an assertion into the answer.
    fields = without(fields, *names, *(name for name in ANSWER_FIELDS if str(fields.get(name)) in cells))
    rules = []
    for kind, value in assertions:
        if (equivalents := _rules_for(kind, value)) is None:
            return fields | {"unjudged": f"with the assertion {brief(kind)}, for which there is no rule"}
        rules += equivalents
    equal = next((rule.removeprefix("equals:") for rule in rules if rule.startswith("equals:")), None)
    if equal is not None and not has(fields, *ANSWER_FIELDS):
        return fields | {"answer": equal, "validate": rules if len(rules) > 1 else []}
    return fields | {"validate": rules}


def _assertion_in(cell: str) -> tuple[str, object]:
    match = _ASSERTION.fullmatch(cell.strip())
    return (match["type"], (match["value"] or "").strip()) if match else ("equals", cell)


def _rules_for(kind: str, value: object) -> list[str] | None:
    negation, name = ("not-", kind.removeprefix("not-")) if kind.startswith("not-") else ("", kind)
    if isinstance(value, Mapping):
        value = json.dumps(as_data(value, "assertion"), ensure_ascii=False)
    items = [str(item) for item in value] if isinstance(value, list) else re.split(r"\s*,\s*", str(value))
    if "{{" in str(value) or "file://" in str(value):
        return None
    if name in ("is-json", "contains-json") and not value:
        rules = [kind]
    elif name == "is-json" and not negation:
        rules = [kind, f"schema:{value}"]
    elif name.endswith("contains-all") and not negation:
        rules = [f"{name.removesuffix('-all')}:{item}" for item in items]
    elif name.endswith("contains-any") and not any("," in item for item in items):
        rules = [f"{kind}:{','.join(items)}"]
    elif name in _SAME_RULES and isinstance(value, str | int | float):
        rules = [f"{kind}:{value}"]
    else:
        return None
    try:
        load_rule(rules, trusted=False)
    except InputError:
        return None
    return rules


def bfcl(fields: Fields) -> Fields:
    question = None if has_prompt(fields) else decoded(fields.get("question"))
    if isinstance(question, list) and len(question) > 1 and all(isinstance(part, list) for part in question):
        reason = "of BFCL's multi-turn tests, which need its simulator"
        return fields | {"messages": question[0], "unjudged": reason}
    if isinstance(question, list) or (isinstance(question, str) and has(fields, "function")):
        fields = fields | {"prompt": question}
    functions = decoded(fields.get("function"))
    are_defined = isinstance(functions, list) and all("name" in Keys(item) for item in functions)
    if has(fields, "tools") or not are_defined:
        return fields
    truth = decoded(fields.get("ground_truth"))
    if isinstance(truth, list) and not all(isinstance(call, Mapping) for call in truth):
        fields = fields | {"unjudged": "whose calls are written as Python code"}
    return fields | {"tools": functions}


def xlam(fields: Fields) -> Fields:
    is_xlam = has(fields, "query") and has(fields, "tools") and not has_prompt(fields)
    return fields | {"prompt": fields["query"]} if is_xlam else fields


def label_studio(fields: Fields) -> Fields:
    task, annotations = fields.get("data"), fields.get("annotations")
    if not isinstance(task, Mapping) or not isinstance(annotations, list):
        return fields
    results = [Keys(item).get("result") for item in annotations if not Keys(item).get("was_cancelled")]
    results = [result for result in results if isinstance(result, list)]
    if not has_prompt(fields):
        annotated = (str(Keys(result[0]).get("to_name")) for result in results)
        shown = Keys(task).get("prompt", "messages", *annotated, "text")
        fields = fields | {"prompt": next(iter(task.values())) if len(task) == 1 else shown}
        fields = fields if has(fields, "prompt") else without(fields, "prompt")
    if has(fields, *ANSWER_FIELDS):
        return fields
    if any(len(result) > 1 for result in results):
        raise InputError(
            "the annotation has several results. "
            "Choose one, as in --column answer=annotations.0.result.0.value."
        )
    labels = [Keys(result[0]).at("value.choices", "value.text") for result in results]
    if not labels or any(label != labels[0] for label in labels):
        return fields | {"unjudged": "on which annotators disagree" if labels else "with no annotation"}
    return fields | {"answer": labels[0]}


def expected_answers(fields: Fields) -> Fields:
    """These names are read only where nothing else gives the answer, since they may hold notes."""
    expected = Keys(fields).get(*EXPECTED_FIELDS)
    if expected is None or has(fields, *ANSWER_FIELDS):
        return fields
    is_whole_chat = has(fields, "messages") and not fields.get("is_request") and not fields.get("is_log")
    if is_whole_chat and any(turn.is_reply for turn in read_turns(fields["messages"])[-1:]):
        return fields
    if has(fields, "answers") and isinstance(listed := decoded(expected), list):
        if not listed:
            return fields | {"unjudged": "with an empty list of answers"}
        expected = listed
    return fields | {"answer": expected, "lists_answers": True}
