"""The streaming, pruned diagnosis against one that holds every logit of every component."""

import random

import numpy as np
import pytest
import torch
from plain import examples_of, logits_of, running, state_of
from scipy import stats
from tiny import tiny_model, tiny_tokenizer

import rasteer
from rasteer.diagnosis.lens import logits as lens
from rasteer.diagnosis.lens import scan
from rasteer.diagnosis.lens.scan import diagnose_components
from rasteer.measure.accuracy import score


@torch.no_grad()
def lens_logits(model, tokens):
    """For GPT-2, from its own weights: [components, vocabulary], and what the final norm divides by."""
    body, seen = model.transformer, []
    projections = [block.attn.c_proj for block in body.h] + [block.mlp.c_proj for block in body.h]
    hooks = [
        module.register_forward_pre_hook(lambda m, args: seen.append((m, args[0][0, -1])))
        for module in (*projections, body.ln_f)
    ]
    logits_of(model, tokens)
    for hook in hooks:
        hook.remove()
    inputs = dict(seen)
    writes = [inputs[module][:, None] * module.weight for module in projections]
    heads = [w.view(model.config.n_head, -1, w.shape[-1]).sum(1) for w in writes[: len(body.h)]]
    written = torch.cat(heads + writes[len(body.h) :])
    logits = ((written - written.mean(1, keepdim=True)) * body.ln_f.weight) @ model.lm_head.weight.T
    return logits - logits.mean(1, keepdim=True), (inputs[body.ln_f].var(unbiased=False) + 1e-5).sqrt()


def reference(model, examples, threshold):
    answers = sorted({example.answer.tokens[0] for example in examples})
    own = np.array([answers.index(example.answer.tokens[0]) for example in examples])
    right, promoted, pushes = [], [], []
    for example, token in zip(examples, np.array(answers)[own], strict=True):
        logits, spread = lens_logits(model, example.context)
        wrong = int(logits_of(model, example.context)[-1].argmax())
        rivals = [other for other in answers if other != token]
        if len(rivals) > 20:
            rivals = [
                t for t in logits_of(model, example.context)[-1].topk(11).indices.tolist() if t != token
            ][:10]
        right.append(logits[:, token] > logits[:, rivals].amax(1))
        promoted.append(logits[:, answers] >= threshold * logits.amax(1, keepdim=True))
        pushes += [(logits[:, token] - logits[:, wrong]) / spread] if wrong != token else []
    right, promoted = np.stack(right), np.stack(promoted)
    groups = np.array([example.row.group for example in examples])
    accuracy, recall, alarms = [], [], []
    for group in dict.fromkeys(groups):
        rows = np.flatnonzero(groups == group)
        accuracy.append(right[rows].mean(0))
        recall.append(np.mean([promoted[row, :, own[row]] for row in rows], 0))
        alarms.append(np.mean([promoted[own != own[row]][:, :, own[row]].mean(0) for row in rows], 0))
    recall = np.array(recall)
    precision = recall / np.maximum(recall + alarms, 1e-30)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-30)
    means = {"precision": precision.mean(0), "recall": recall.mean(0), "f1": f1.mean(0)}
    return {"accuracy": np.array(accuracy).T, "contribution": torch.stack(pushes).mean(0).numpy(), **means}


@pytest.mark.parametrize(
    ("letters", "threshold"), [("ABC", 0.5), ("ABCD", 0.2), ("ABCDEFGHIJKLMNOPQRSTUVWXYZ", 0.5)]
)
def test_scores_equal_the_plain_reference(letters, threshold, monkeypatch):
    # Small chunks and buffers, so that pruning and flushing both happen many times.
    monkeypatch.setattr(lens, "_CHUNK", 16)
    monkeypatch.setattr(scan, "_LEAST_BUFFER", 2**12)
    model, rng = tiny_model(), random.Random(1)
    rows = [
        {
            "prompt": f"{n} {rng.choice(['is', 'or'])}:",
            "answer": rng.choice(letters) + "\n",
            "group": f"g{n % 3}",
        }
        for n in range(90)
    ]
    with running(model, batch_tokens=64) as runner:
        examples = examples_of(runner, rows)
        examples = [e for e in examples if logits_of(model, e.context)[-1].argmax() != e.answer.tokens[0]]
        scores = diagnose_components(runner, examples, "both", threshold)
    expected = reference(model, examples, threshold)
    assert expected["f1"].max() > 0
    for name, values in expected.items():
        assert getattr(scores, name) == pytest.approx(values, abs=1e-4), name


def test_the_papers_neuron_filter_is_exact(monkeypatch):
    monkeypatch.setattr(lens, "_CHUNK", 16)
    model = tiny_model(seed=3)
    with running(model) as runner:
        examples = examples_of(runner, [{"prompt": "x:", "answer": "A"}, {"prompt": "y:", "answer": "B"}])
        scores = diagnose_components(runner, examples, "neurons", 0.5)
    order = lens_logits(model, examples[0].context)[0][8:].argsort(1)
    ends = torch.cat([order[:, :50], order[:, -50:]], 1)
    answers = torch.tensor([example.answer.tokens[0] for example in examples])
    assert scores.near_top.tolist() == torch.isin(ends, answers).any(1).tolist()


def test_the_spread_is_that_of_the_plain_models_margins():
    model = tiny_model()
    rows = [{"prompt": f"{n} is {n * n}:", "answer": "A", "distractors": ["B"]} for n in range(41)]
    with running(model) as runner:
        examples = examples_of(runner, rows)
        scores = diagnose_components(runner, examples, "heads", 0.5)
        margins = [outcome.margin for outcome in score(runner, examples)]
    assert scores.spread.item() > 0
    assert scores.spread.item() == pytest.approx(
        stats.median_abs_deviation(margins, scale="normal"), abs=0.01
    )


def test_one_answer_leaves_precision_undefined():
    rows = [{"prompt": f"{n}:", "answer": " red"} for n in range(10)]
    head = rasteer.diagnose(tiny_model(), rows, tokenizer=tiny_tokenizer()).heads[0]
    assert (head["precision"], head["f1"]) == (None, None)
    assert 0 <= head["recall"] <= 1


def test_weights_are_untouched_and_padding_rows_ignored():
    padded, plain = tiny_model(vocab_size=400), tiny_model()
    padded.transformer.wte.weight.data[384:] = 0
    weights = padded.state_dict()
    plain.load_state_dict(
        {n: w[:384] if n.endswith(("wte.weight", "lm_head.weight")) else w for n, w in weights.items()}
    )
    before = state_of(padded)
    rows = [{"prompt": f"{n}:", "answer": "AB"[n % 2]} for n in range(20)]
    ours, theirs = (
        rasteer.diagnose(model, rows, tokenizer=tiny_tokenizer(), top=0) for model in (padded, plain)
    )
    assert state_of(padded) == before
    assert ours.scores.f1 == pytest.approx(theirs.scores.f1)
    assert ours.promotes == theirs.promotes


def test_ranking_and_reranking(tmp_path):
    rows = [{"prompt": f"{n} {'yes' if n % 2 else 'no'}:", "answer": "AB"[n % 2]} for n in range(40)]
    rasteer.diagnose(tiny_model(), rows, tokenizer=tiny_tokenizer(), top=0, output=tmp_path)
    for metric, threshold in (("f1", 0.7), ("recall", 0.3), ("precision", 1.0)):
        result = rasteer.load(tmp_path).rerank(metric=metric, accuracy_threshold=threshold)
        keys = [(e["generality"], e[metric], round(sum(e["accuracy"].values()), 9)) for e in result.neurons]
        assert len(keys) == 96
        assert keys == sorted(keys, reverse=True)
        assert all(
            e["generality"] == sum(a >= threshold for a in e["accuracy"].values()) for e in result.heads
        )
    assert len(result.to_frame()) == 104
