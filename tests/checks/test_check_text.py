import json
import math
from dataclasses import replace

import pytest
import torch
from tiny import save_tiny

from rasteer import InputError, check
from rasteer.tasks.loading import read_passages

LINES = [f"The capital of France is Paris, {number} times." for number in range(7)]


def test_kl_and_perplexity_match_a_direct_computation(model, patch):
    network, tokenizer = model
    kl, losses = [], ([], [])
    for line in LINES:
        tokens = torch.tensor([tokenizer.encode(line)])
        base = network(tokens).logits[0, :-1].detach().log_softmax(-1)
        with patch.applied(network):
            patched = network(tokens).logits[0, :-1].detach().log_softmax(-1)
        kl += (base.exp() * (base - patched)).sum(-1).tolist()
        for side, scores in zip(losses, (base, patched), strict=True):
            side += (-scores.gather(1, tokens[0, 1:, None])[:, 0]).tolist()
    result = check(patch, model=model, text=LINES)
    assert result.to_dict()["kl"] == pytest.approx(sum(kl) / len(kl), rel=1e-3)
    assert result.kl_interval[0] < result.kl < result.kl_interval[1]
    expected = [math.exp(sum(side) / len(side)) for side in losses]
    assert [result.perplexity.before, result.perplexity.after] == pytest.approx(expected, rel=1e-3)
    assert result.perplexity.interval[0] < expected[1] - expected[0] < result.perplexity.interval[1]
    assert result.text == {"source": "The text", "passages": 7, "tokens": len(kl)}
    assert "perplexity" in repr(result)


def test_a_passage_past_the_context_loses_no_token(model, patch):
    text = " ".join(LINES * 12)
    tokens = len(model[1].encode(text))
    assert tokens > 3 * 256
    assert check(patch, model=model, text=[text]).text["tokens"] == tokens - 1


@pytest.mark.parametrize(
    ("name", "content", "passages"),
    [
        ("lines.txt", "one two\nthree four\n\n", ["one two", "three four"]),
        ("paragraphs.txt", "one\ntwo\n \nthree\n", ["one\ntwo", "three"]),
        ("rows.jsonl", '{"text": "one\\ntwo"}\n', ["one\ntwo"]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_passage_is_a_paragraph_or_else_a_line(tmp_path, name, content, passages, encoding):
    (tmp_path / name).write_text(content, encoding=encoding, newline="\r\n")
    assert read_passages(tmp_path / name) == passages


def test_task_rows_are_measured_on_their_answers(model, patch):
    result = check(patch, model=model, text=[{"prompt": "The capital is", "answer": " Paris"}])
    assert result.text["tokens"] == len(model[1].encode(" Paris"))
    assert result.kl_interval is None


def test_by_default_the_patch_names_the_model_and_guard_text_is_measured(tmp_path, patch):
    folder = save_tiny(tmp_path / "model")
    replace(patch, model={"name": str(folder)}).save(tmp_path / "patch.json")
    result = check(tmp_path / "patch.json")
    assert result.kl > 0.001
    assert json.loads(json.dumps(result.to_dict()))["generation"]["prompts"] == 8
    assert "Free generation" in repr(result)


def test_a_patch_of_ones_changes_nothing(model, patch):
    result = check(replace(patch, heads={"L0H0": 1.0}, neurons={}), model=model, text=LINES)
    assert (result.kl, result.perplexity.verdict) == (0, "no clear change")


def test_predictions_that_are_not_finite_fail_the_check(model, patch):
    with torch.no_grad():
        model[0].model.layers[1].mlp.up_proj.bias[5] = 1e36
        model[0].model.layers[1].mlp.down_proj.weight[:, 5] = 1e-36
    result = check(replace(patch, neurons={"L1N5": 1e4}), model=model, text=LINES)
    assert (result.kl, result.to_dict()["kl"], result.perplexity.verdict) == (math.inf, None, "worse")
    assert "not finite" in repr(result)


def test_text_with_nothing_to_predict_is_refused(model, patch):
    with pytest.raises(InputError, match="nothing to predict"):
        check(patch, model=model, text=["a"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"text": "missing.txt"}, "no such file"),
        ({"text": []}, "no rows"),
        ({"limit": 3}, "only to a --benchmark"),
        ({"benchmark": "humaneval", "limit": 0}, "limit must be"),
        ({"time_limit": 0}, "time-limit"),
        ({"memory_limit": 1}, "memory-limit"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(patch, options, message):
    with pytest.raises(InputError, match=message):
        check(patch, **options)
