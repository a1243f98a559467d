"""The layouts of test sets and labelling tools: promptfoo, BFCL, xLAM, Label Studio and OpenAI's evals."""

import json
import re
from collections.abc import Mapping

from rasteer.errors import InputError
from rasteer.tasks.fields import ANSWER_FIELDS, EXPECTED_FIELDS, Fields, Keys, has, has_prompt, without
from rasteer.tasks.rules.choosing import load_rule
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
    given = decoded(fields.get("assert"))
    assertions = [_assertion_in(cell) for cell in cells if cell.strip()]
    assertions += map(Keys, given if isinstance(given, list) else ())
    options = Keys(fields.get("options") if assertions else None)
    prefix, suffix = (fields.get(f"__{name}") or options.get(name) or "" for name in ("prefix", "suffix"))
    if isinstance(fields.get("prompt"), str):
        fields = fields | {"prompt": f"{prefix}{fields['prompt']}{suffix}"}
    if not assertions:
        return fields
    # --column answer=__expected has copied an assertion into the answer.
    fields = without(fields, *names, *(name for name in ANSWER_FIELDS if str(fields.get(name)) in cells))
    assertions = [assertion for assertion in assertions if _weight(assertion) != 0]
    if reason := _why_unjudged(assertions, options, Keys(fields).get("threshold", "__threshold")):
        return fields | {"unjudged": reason}
    rules = [rule for assertion in assertions for rule in _rules_for(assertion) or ()]
    equal = next((one.get("value") for one in assertions if one.get("type") == "equals"), None)
    if equal is not None and not has(fields, *ANSWER_FIELDS):
        return fields | {"answer": _as_json(equal), "validate": rules if len(rules) > 1 else []}
    return fields | {"validate": rules}


def _why_unjudged(assertions: list[Keys], options: Keys, threshold: object) -> str:
    if not assertions:
        return "with a weight of 0 on every assertion"
    if any(keys.get("transform", "postprocess", "transform_vars") for keys in (*assertions, options)):
        return "with a promptfoo transform, which is code"
    if unknown := [assertion for assertion in assertions if _rules_for(assertion) is None]:
        return f"with the assertion {brief(unknown[0].get('type'))}, for which there is no rule"
    # Rules must all pass, so a threshold is honoured only if no assertion may fail under it.
    weights = list(map(_weight, assertions))
    if threshold is not None and not 1 - min(weights) / sum(weights) < _number(threshold) <= 1:
        return "with a threshold that lets some assertions fail"
    return ""


def _weight(assertion: Keys) -> float:
    return _number(assertion.get("weight")) if "weight" in assertion else 1


def _number(value: object) -> float:
    if not re.fullmatch(r"\d*\.?\d+", str(value)):
        raise InputError(f"a weight or threshold must be a number from 0 up, not {brief(value)}.")
    return float(str(value))


def _as_json(value: object) -> object:
    is_data = isinstance(value, Mapping | list)
    return json.dumps(as_data(value, "assertion"), ensure_ascii=False) if is_data else value


def _assertion_in(cell: str) -> Keys:
    match = _ASSERTION.fullmatch(cell.strip())
    kind, value = (match["type"], (match["value"] or "").strip()) if match else ("equals", cell)
    return Keys({"type": kind, "value": value})


def _rules_for(assertion: Keys) -> list[str] | None:
    kind, value = str(assertion.get("type")), assertion.get("value")
    negation, name = ("not-", kind.removeprefix("not-")) if kind.startswith("not-") else ("", kind)
    items = [str(item) for item in value] if isinstance(value, list) else re.split(r"\s*,\s*", str(value))
    if "{{" in str(value) or "file://" in str(value):
        return None
    if name in ("is-json", "contains-json") and not value:
        rules = [kind]
    elif name == "is-json" and not negation:
        rules = [kind, f"schema:{_as_json(value)}"]
    elif kind == "equals" and isinstance(value, Mapping | list):
        rules = ["is-json", f"schema:{_as_json({'const': value})}"]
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
    if has(fields, "answers") and isinstance(listed := decoded(expected), list):
        if not listed:
            return fields | {"unjudged": "with an empty list of answers"}
        expected = listed
    return fields | {"answer": expected, "lists_answers": True, "is_log": has(fields, "messages")}
