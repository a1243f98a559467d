import ast
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rasteer.errors import InputError
from rasteer.tasks import load_rule

PREAMBLES = [
    "",
    "1) Don't forget (really\n",
    "It broke :(\n",
    "Here's the code: ",
    "Example #2: ",
    "Input: f(g(2\nOutput: f(g(2))\nInput: ",
    'A 5" nail [sic\n\n```\n',
    "# a comment (\n",
]


@pytest.mark.parametrize("preamble", PREAMBLES)
@pytest.mark.parametrize(
    ("name", "prompt", "good", "bad"),
    [
        ("brackets", "print(str(1", "))", [")", ")))", ")]", ""]),
        ("python", "print(str(1", "))", [")", ")))", " 2))"]),
        ("json", '{"a": [1', "]}", ["]", "]}}", ",]}", ", NaN]}", "]} x"]),
        ("json", '{\n"a": {\n  "b": ")"\n},\n"c": [\n1', "]}\n", ["]\n"]),
        ("python", "f(a,\n  g(b", "))\n", [")\n"]),
    ],
)
def test_earlier_text_changes_nothing(preamble, name, prompt, good, bad):
    rule = load_rule(name)
    assert rule.passes(preamble + prompt, good)
    assert [output for output in bad if rule.passes(preamble + prompt, output)] == []


@pytest.mark.parametrize(
    ("name", "prompt", "output", "passes"),
    [
        ("brackets", 'f("(', "\", ')')  # (", True),
        ("brackets", "f(a", " // 2)", True),
        ("brackets", "f(f'''a\n(", "\n''')", True),
        ("brackets", "f(a", "); // )", True),
        ("brackets", "f(a", " /* ) */", False),
        ("brackets", 'f("""a\n(', '\n""")', True),
        ("brackets", "f(g(1", ")\n)", True),
        ("brackets", "x = [\n", "", False),
        ("brackets", "", "1) Sure:\n```python\nf(g(1))\n```\n2) Done", True),
        ("brackets", "", "```\nf(g(1)\n```", False),
        ("brackets", "", "", False),
        ("python", "```python\nf(1", ")\n```\nThat's it.", True),
        ("python", "", "```sh\npip install x\n```\n```python\nimport x\n```", True),
        ("python", "", "Sure, here it is", False),
        ("python", "", "def f():", False),
        ("python", "", "raise SystemExit", True),
        ("python", "", "x = '```'", True),
        ("python", "    elif f(g(1", ")):\n", True),
        ("python", "@cache(size(1", "))\n", True),
        ("python", "def f(x):\n", "    return x\n", True),
        ("python", "def f(x):\n", "return x\n", False),
        ("python", "def f(x):\n    return g(x", ")\n\ndef h():\n    pass\n", True),
        ("python", "Print the number one.\n", "print(1)\n", True),
        ("python", "Print the number one.", "\nprint(1)\n", True),
        ("python", "x =", "\nprint(1)\n", False),
        ("python", "", "(" * 500 + ")" * 500, False),
        ("json", "As JSON:", ' {"a": 1}', True),
        ("json", '{"a": 1}\n', '{"a": 2}', True),
        ("json", 'json.loads({"a": "b', '"}', True),
        ("json", "", '```json\n{"a": 1}\n```', True),
        ("json", "", "{'a': 1}", False),
        ("json", "", "[" * 5000, False),
        (r"regex:^\d+$", "2 + 2 =", " 4\n", True),
        (r"regex:^\d+$", "2 + 2 =", " 4 or so", False),
        ("regex:a:b", "", "xa:by", True),
    ],
    ids=lambda value: str(value)[:20],
)
def test_passes(name, prompt, output, passes):
    assert load_rule(name).passes(prompt, output) is passes


@pytest.mark.parametrize(
    ("name", "prompt", "output", "mended"),
    [
        ("brackets", "f(g(1", ")\n", "))\n"),
        ("brackets", "f(g(1", ")))\n", "))\n"),
        ("brackets", "f([1", "))", "])"),
        ("brackets", "f(g(1", ");  # done\n", "));  # done\n"),
        ("brackets", "f(g(1", ")\nh(2)\n", "))\nh(2)\n"),
        ("brackets", 'f("a', ")", None),
        ("python", "if f(g(1", "):\n", ")):\n"),
        ("python", "f(1", " 2)", None),
        ("python", "", "So:\n```python\nf(g(1)\n```", "So:\n```python\nf(g(1))\n```"),
        ("json", '{"a": [1', "}", "]}"),
        ("json", '{"a": [1', ", 2,]}", ", 2]}"),
        ("json", '{"a": "b', "c", 'c"}'),
        ("json", "", '{"a": 1} Enjoy!', '{"a": 1}'),
    ],
)
def test_mend(name, prompt, output, mended):
    assert load_rule(name).mend(prompt, output) == mended


@pytest.mark.parametrize(
    ("name", "prompt", "kept", "rest"),
    [
        ("brackets", "f(g(1", "))\n", "f(g("),
        ("brackets", "f(g(1", ")\n", "\nh(2))"),
        ("brackets", "f(g(1", ")))\n", "  h(2"),
        ("python", "f(1,", "\n  2,\n)  # two\n", "x = ("),
        ("python", "def f():\n", "\n    return 1\n", "def"),
        ("json", '{"a": [1', "]}", ' and {"b'),
        ("json", '{"a": [1', "]}}\n", "{"),
        ("json", '{"a": [1', "]\n", '{"b": 2}'),
        ("json", "", '```json\n{"a": 1}\n```', "\nAnything else?"),
        ("python", "", "x = 1\ny = 2\n", ""),
        (r"regex:^\d+$", "2 + 2 =", " 4\n", "3 + 3 ="),
        (r"regex:a\nb", "x", "a\nb", ""),
    ],
)
def test_clip(name, prompt, kept, rest):
    assert load_rule(name).clip(prompt, kept + rest) == kept


PIECES = st.sampled_from([*"()[]{}\"',:;#\n\\ a1", "```", '"""', "    ", "if ", "//"])
CODE = st.lists(PIECES, max_size=10).map("".join)


@pytest.mark.parametrize("name", ["brackets", "json", "python"])
@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(CODE, CODE)
def test_any_text_is_mended_only_if_it_fails(name, prompt, output):
    rule = load_rule(name)
    assert (rule.mend(prompt, output) == output) == rule.passes(prompt, output)


NESTS = {
    "brackets": (["f(", "[1, ", "{2: "], ast.parse),
    "python": (["f(", "[1, ", "{2: "], ast.parse),
    "json": (["[1, ", '{"k": '], json.loads),
}


@pytest.mark.parametrize("name", NESTS)
@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.data())
def test_wrong_closers_fail_and_are_mended_to_the_right_ones(name, data):
    """Python's own parsers are the oracle."""
    rule, (pieces, parse) = load_rule(name), NESTS[name]
    openers = data.draw(st.lists(st.sampled_from(pieces), min_size=1, max_size=5))
    prompt = "".join(openers) + "3"
    right = "".join({"f": ")", "[": "]", "{": "}"}[opener[0]] for opener in reversed(openers))
    wrong = data.draw(st.text(")]}", min_size=1, max_size=6).filter(lambda closers: closers != right))
    parse(prompt + right)
    with pytest.raises((SyntaxError, ValueError)):
        parse(prompt + wrong)
    assert rule.passes(prompt, right) and not rule.passes(prompt, wrong)
    assert rule.mend(prompt, wrong) == right
    assert rule.clip(prompt, right + "\nmore(").rstrip() == right


def test_functions():
    assert load_rule(lambda output: output == "b").passes("a", "b")
    assert load_rule(lambda prompt, output: prompt + output == "ab").passes("a", "b")
    assert load_rule(lambda output, strict=True: strict and output == "b").passes("a", "b")
    assert not load_rule(str.isdigit).passes("1", "b")
    with pytest.raises(InputError, match="raised ZeroDivisionError"):
        load_rule(lambda output: 1 / 0).passes("a", "b")


def test_function_in_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "own_rules.py").write_text("def short(output):\n    return len(output) < 3\n")
    monkeypatch.chdir(tmp_path)
    search_path = list(sys.path)
    rule = load_rule("own_rules:short")
    assert (rule.name, rule.passes("", "ab"), rule.passes("", "abc")) == ("own_rules:short", True, False)
    assert sys.path == search_path


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("yaml", "is not a rule"),
        ("regex:", "needs a pattern"),
        ("regex:(", "not a valid regular expression"),
        ("no_such_module:f", "cannot be imported"),
        ("json:nothing", "has no function"),
        (lambda: True, "must take"),
    ],
)
def test_bad_rules(spec, message):
    with pytest.raises(InputError, match=message):
        load_rule(spec)
