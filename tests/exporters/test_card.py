"""What the model card and the summary tell the user."""

import json
import re
import shlex
import shutil
from dataclasses import replace

import pytest
from exporters.exporting import files_in, typed_patch
from markdown_it import MarkdownIt
from plain import QUICK, write_rows
from tiny import save_tiny

import rasteer
from rasteer import export
from rasteer.commands.export.card import card_section
from rasteer.commands.shared.folder import CHANGES
from rasteer.report.safety import printable

TEXTS = [
    "<script>alert(1)</script> &amp;",
    "![i](pic.png) [l](page.html) `a|b",
    "\x1b[31mRED\x1b]0;t\x07",
    "\u202eevil\x9b2J\ud800",
    "a\\|b\n# H",
    "日本語 _x_ **y** ~~z~~ $\\frac{a$ <https://a.example> \\",
]


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_users_text_stays_text_in_the_card(text):
    side = {"accuracy": 0.5, "groups": {text: 0.5, "other": 1}}
    details = {"effect": {"before": side, "after": side}, "method": text, "template": {text: text}}
    card = card_section(typed_patch("tiny", warnings=[text], **details), None, [])
    blocks = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(card)
    pieces = [piece for block in blocks for piece in block.children or []]
    assert {piece.type for piece in pieces} == {"text", "strong_open", "strong_close"}
    assert sum(printable(text) in piece.content for piece in pieces) == 3
    assert card.replace("\n", "").isprintable()


def test_the_repair_s_warnings_open_the_card_and_the_summary(source, tmp_path):
    warnings = ["Replies loop more often (12% to 50%).", "\x1b[31mThe group \u202ea\nb fell."]
    result = export(typed_patch(source, warnings=warnings), "ia3", tmp_path / "o\x1b[0mut", verify=False)
    paragraphs = (
        (result.path / "README.md").read_text().partition("## Repaired with rasteer")[2].split("\n\n")
    )
    assert paragraphs[1] == f"**Warning:** {warnings[0]}"
    assert paragraphs[2].endswith("fell.")
    for shown in (result.summary(), repr(result)):
        assert shown.splitlines()[:2] == [f"Warning from the repair: {printable(text)}" for text in warnings]
        assert shown.replace("\n", "").isprintable()
    assert json.loads(json.dumps(result.to_dict()))["warnings"] == warnings


def test_the_card_opens_with_ship_and_gives_each_reason_once(source, tmp_path):
    reason = {"kind": "kl", "ship": "review", "finding": "Other text moved.", "remedy": "Lower the budget."}
    patch = typed_patch(
        source, ship="review", reasons=[reason], warnings=["Other text moved. Lower the budget."]
    )
    result = export(patch, "ia3", tmp_path / "out", verify=False)
    card = (result.path / "README.md").read_text().partition("## Repaired with rasteer\n\n")[2]
    assert card.startswith("**Ship: review.**")
    assert card.count("Other text moved. Lower the budget.") == 1
    assert (result.ship, result.summary()[:12]) == ("review", "Ship: review")


def test_no_export_holds_the_user_s_prompts_or_replies(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model")
    # Answers with no space before them draw a warning that quotes a row, and they name the groups.
    rows = [
        {"prompt": f"{n} zqprompt {word}", "answer": f"zq{answer}", "distractors": [f"zq{wrong}"]}
        for n in range(30)
        for word, answer, wrong in (("yes", "red", "blue"), ("no", "blue", "red"))
    ]
    task, options = write_rows(folder / "mine.json", rows), QUICK | {"max_kl": 50.0, "guard_tokens": 128}
    result = rasteer.repair(folder, task, method="fit", output=folder / "repair", **options)
    assert "zq" in result.patch.to_json()
    (folder / "repair" / CHANGES).write_text("zqprompt")  # As a repair beside traffic writes it.
    quoting = ["The group zqred got worse.", """Row 3 became "it's 'zqred' now", from 'zqblue'."""]
    details = {"warnings": [*result.patch.details["warnings"], *quoting], "a later field": "zqprompt"}
    patch = replace(result.patch, details=result.patch.details | details)
    for format in ("checkpoint", "lora", "ia3", "gguf-lora"):
        export(patch, format, tmp_path / "exports" / format, verify=False)
    leaks = re.compile(rb"zq(prompt|red|blue)")
    assert [name for name, content in files_in(tmp_path / "exports").items() if leaks.search(content)] == []
    assert "| group 2 |" in (tmp_path / "exports/lora/README.md").read_text()


def test_the_template_s_settings_come_as_commands(source, tmp_path):
    template = {"enable_thinking": False, "date_string": "26 Jul '24"}
    result = export(typed_patch(source, template=template), "ia3", tmp_path / "out", verify=False)
    for text in (result.summary(), (result.path / "README.md").read_text()):
        commands = [line for line in text.splitlines() if "chat-template-kwargs" in line]
        assert [json.loads(shlex.split(line)[-1]) for line in commands] == [template] * 2
        assert repr(template) in text


def test_the_day_on_the_template_s_clock_is_not_offered_as_a_variable():
    card = card_section(typed_patch("tiny", template={"date": "2025-01-01"}), None, [])
    assert ("strftime_now" in card, "2025-01-01" in card, "kwargs" in card) == (True, True, False)


@pytest.mark.parametrize(("family", "refused"), [("gpt2", 1), ("bloom", 1), ("falcon", 1), ("qwen2", 0)])
def test_a_lora_that_vllm_cannot_take_says_so(tmp_path, family, refused):
    result = export(
        typed_patch(save_tiny(tmp_path / "source", family)), "lora", tmp_path / "out", verify=False
    )
    assert len(result.notes) == (result.path / "README.md").read_text().count("vLLM takes no LoRA") == refused


@pytest.mark.parametrize("format", ["checkpoint", "lora"])
@pytest.mark.parametrize(("penalty", "notes"), [(1.0, 0), (1.1, 1)])
def test_a_repetition_penalty_is_named(source, tmp_path, format, penalty, notes):
    folder = shutil.copytree(source, tmp_path / "source")
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": penalty}))
    result = export(typed_patch(folder), format, tmp_path / "out", verify=False)
    assert len(result.notes) == (result.path / "README.md").read_text().count("penalty of 1.1") == notes
