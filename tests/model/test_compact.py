"""A large bf16 checkpoint keeps its weights in bf16 on a CPU, and computes as in fp32."""

import pytest
import torch
from plain import chat_rows, logits_of, running
from tiny import FAMILIES, MORE_FAMILIES, tiny_model, tiny_tokenizer

import rasteer
from rasteer.model.loading import compact

TOKENS = range(3, 30)


@pytest.fixture(autouse=True)
def every_model_is_large(monkeypatch):
    monkeypatch.setattr(compact, "MOST_COPIED_WEIGHTS", 0)
    monkeypatch.setattr(compact, "_LEAST_NARROW_WEIGHTS", 1000)


def saved(folder, family="llama", dtype=torch.bfloat16):
    tiny_model(family).to(dtype).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def dtypes(model):
    return {weight.dtype for weight in model.parameters()}


@pytest.mark.parametrize("family", [*FAMILIES, *MORE_FAMILIES])
def test_its_logits_are_those_of_the_model_in_fp32(tmp_path, family):
    folder = saved(tmp_path, family)
    with running(folder) as runner, running(folder, dtype="float32") as wide:
        assert runner.anatomy.dtype == torch.float32
        torch.testing.assert_close(
            logits_of(runner.model, TOKENS), logits_of(wide.model, TOKENS), atol=1e-4, rtol=1e-3
        )


def test_only_a_bf16_checkpoint_with_no_dtype_given_is_compact(tmp_path):
    narrow, wide = saved(tmp_path / "narrow"), saved(tmp_path / "wide", dtype=torch.float32)
    with running(narrow) as runner:
        assert dtypes(runner.model) == {torch.bfloat16, torch.float32}
    for folder, options in ((wide, {}), (narrow, {"dtype": "float32"})):
        with running(folder, **options) as runner:
            assert dtypes(runner.model) == {torch.float32}


def test_its_diagnosis_is_the_same(tmp_path):
    folder = saved(tmp_path)
    ours, wide = (
        rasteer.diagnose(folder, chat_rows(), device="cpu", dtype=dtype) for dtype in (None, "float32")
    )
    assert ours.scores.contribution == pytest.approx(wide.scores.contribution, abs=1e-4)


def test_its_repair_holds_in_fp32_and_in_an_export(tmp_path):
    folder = saved(tmp_path / "model")
    result = rasteer.repair(folder, chat_rows(), max_kl=1, guard_tokens=256)
    assert result.after.accuracy >= 0.9
    again = rasteer.evaluate(folder, chat_rows(), patch=result.patch, dtype="float32")
    assert (again.accuracy, again.warnings) == (result.after.accuracy, [])
    assert rasteer.export(result.patch, "lora", tmp_path / "adapter").verified
