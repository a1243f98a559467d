"""Displays of results that a model produced."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
from tiny import save_tiny, tiny_model, tiny_tokenizer

import rasteer
from rasteer import report

ROOT = Path(__file__).parents[2]


def run_script(monkeypatch, script, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
    runpy.run_path(str(ROOT / script), run_name="__main__")


def test_the_printed_waterfall_adds_up_to_the_models_logit_difference():
    model, tokenizer = tiny_model("llama"), tiny_tokenizer()
    patch = rasteer.Patch({"name": "tiny"}, {"L1H2": 3.0}, {"L0N5": 0.0})
    result = rasteer.explain(model, "x = ", "4", against="7", patch=patch, tokenizer=tokenizer, top=3)
    right, wrong = tokenizer.convert_tokens_to_ids(["4", "7"])

    def difference():
        with torch.no_grad():
            logits = model(**tokenizer("x = ", return_tensors="pt")).logits[0, -1]
        return float(logits[right] - logits[wrong])

    before = difference()
    with patch.applied(model):
        after = difference()
    for printed, real in zip(report.text(result).split("With the patch"), (before, after), strict=True):
        printed = printed.partition("Direct pushes")[2]
        *parts, total = (float(push.replace("−", "-")) for push in re.findall(r" ([+−]\d+\.\d\d) ", printed))
        assert len(parts) == 9
        assert total == pytest.approx(real, abs=0.006)
        assert sum(parts) == pytest.approx(real, abs=0.005 * len(parts))


@pytest.mark.parametrize("max_kl", [10, 1e-9])
def test_a_repair_displays_the_same_after_reloading(tmp_path, max_kl):
    rows = [
        {"prompt": f"x = {number}\ny = ", "answer": "4", "distractors": ["7" if number % 2 else "e"]}
        for number in range(120)
    ]
    options = {"tokenizer": tiny_tokenizer(), "guard_tokens": 512, "steps": 3, "size": 32, "max_kl": max_kl}
    result = rasteer.repair(tiny_model(), rows, cross_validate_below=0, output=tmp_path / "run", **options)
    assert result.repaired == (max_kl > 1)
    loaded = rasteer.load(tmp_path / "run")
    assert report.text(loaded) == report.text(result)
    assert report.page(loaded) == (tmp_path / "run/report.html").read_text(encoding="utf-8")


def test_the_example_runs(tmp_path, monkeypatch, capsys):
    pytest.importorskip("pandas")
    run_script(monkeypatch, "examples/study_a_failure.py", save_tiny(tmp_path / "model"), tmp_path)
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("Most reliable heads", "Most accurate: k =", "remainder"))
    for name in ("head_accuracy.pdf", "accuracy_by_k.csv", "waterfall.pdf"):
        assert (tmp_path / "figures" / name).stat().st_size
