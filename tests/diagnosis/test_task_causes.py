"""Sound components, culprits and a patch's parts, on models where the truth is planted."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
from plain import examples_of, folded, logits_of, running
from pydantic import TypeAdapter
from tiny import tiny_model, tiny_tokenizer

import rasteer
from rasteer import report
from rasteer.diagnosis.causal.culprits import find_culprits
from rasteer.diagnosis.causal.patch_parts import find_patch_parts
from rasteer.diagnosis.lens.decisions import Decider
from rasteer.diagnosis.lens.logits import Lens
from rasteer.diagnosis.lens.scan import diagnose_components
from rasteer.diagnosis.lens.tokens import standing_out
from rasteer.patches.change import Change
from rasteer.patches.low_rank import LowRank, rounded

TOKENIZER = tiny_tokenizer()
(RED,), (BLUE,), (YES,), (NO,) = (TOKENIZER.encode(word) for word in (" red", " blue", " yes", " no"))
SOUND, FAULTY = "L0N0", "L1N1"


def planted(fault=0.0):
    """SOUND turns yes and no into red and blue. FAULTY always pushes for blue, as hard as `fault`."""
    model = tiny_model("gpt_neox", hidden_size=64, hidden_act="relu")
    body, axis = model.gpt_neox, torch.eye(64)
    asks, tells = axis[0] - axis[1], axis[2] - axis[3]
    for name, weight in model.named_parameters():
        weight.data = torch.ones_like(weight) if name.endswith("norm.weight") else 0.05 * weight.data
    body.get_input_embeddings().weight.data[[YES, NO]] = torch.stack([asks, -asks])
    model.get_output_embeddings().weight.data[[RED, BLUE]] = torch.stack([tells, -tells])
    first, last = (layer.mlp for layer in body.layers)
    first.dense_h_to_4h.weight.data[[0, 1]] = torch.stack([asks, -asks])
    first.dense_4h_to_h.weight.data[:, [0, 1]] = 0.03 * torch.stack([tells, -tells], 1)
    last.dense_h_to_4h.weight.data[1], last.dense_h_to_4h.bias.data[1] = 0, 1
    last.dense_4h_to_h.weight.data[:, 1] = -fault * tells
    return model


def colours(count=40, start=0, **more):
    return [
        {"prompt": f"{n}{word}", "answer": answer, "distractors": [wrong], "group": word, **more}
        for n in range(start, start + count)
        for word, answer, wrong in ((" yes", " red", " blue"), (" no", " blue", " red"))
    ]


def sound_of(model, rows):
    with running(model) as runner:
        scores = diagnose_components(runner, examples_of(runner, rows), "both", 0.5)
    return [entry["name"] for entry in scores.sound_entries()], scores


def test_a_planted_mechanism_is_sound_and_its_fault_is_the_culprit(tmp_path):
    rows = colours(split="train") + colours(15, 100, split="dev")
    result = rasteer.diagnose((planted(fault=0.5), TOKENIZER), rows, output=tmp_path)
    sound = {entry["name"]: entry["above_chance"] for entry in result.sound}
    assert sound[SOUND] == pytest.approx(0.25)
    assert FAULTY not in sound
    found = result.culprits
    assert (found.components, found.diffuse) == ([FAULTY], False)
    assert (found.rows, found.failing, found.flipped, found.broken) == (30, 15, 15, 0)
    assert found.random_flipped < found.flipped
    assert (result.descriptions[FAULTY].favours, result.descriptions[FAULTY].opposes) == ([" blue"], [" red"])
    assert {example.answer for example in result.descriptions[SOUND].examples} == {" red"}
    loaded = rasteer.load(tmp_path)
    assert (loaded.sound, loaded.culprits, loaded.descriptions) == (result.sound, found, result.descriptions)
    assert "flips 15 of 15 failing held-out rows" in " ".join(report.text(loaded).split())


@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_sound_on_random_labels(seed):
    rng = random.Random(seed)
    rows = [{"prompt": row["prompt"], "answer": rng.choice([" red", " red", " blue"])} for row in colours()]
    assert sound_of(planted(), rows * 3)[0] == []


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_nothing_is_sound_on_random_weights_though_votes_follow_the_labels(family):
    sound, scores = sound_of(tiny_model(family), colours())
    assert scores.above_chance.max() > 0.3
    assert sound == []


def test_rows_are_read_where_the_answers_differ():
    rows = [{"prompt": f"{n}:", "answer": f'{{"a": "{"XYZ"[n % 3]}", "b": {n}}}'} for n in range(30)]
    with running() as runner:
        examples = examples_of(runner, [*rows, {"prompt": "odd:", "answer": "Q"}])
        assert [runner.encoder.pieces[token] for token in Decider(examples, 384).tokens] == list("QXYZ")
        scores = diagnose_components(runner, examples, "both", 0.5)
    assert scores.failed.all()
    assert scores.tested.item() == 30
    assert not scores.sound.any()


def test_one_answer_cannot_show_soundness():
    sound, scores = sound_of(planted(), [row for row in colours() if row["answer"] == " red"])
    assert scores.accuracy.max() == 1
    assert (sound, scores.tested.item()) == ([], 0)


def test_random_labels_have_no_culprits_and_held_out_counts_are_real():
    model, rng = tiny_model(), random.Random(0)
    pairs = [rng.sample([" red", " blue"], 2) for _ in range(160)]
    rows = [{"prompt": f"{n} is", "answer": a, "distractors": [b]} for n, (a, b) in enumerate(pairs)]
    with running(model) as runner:
        examples = examples_of(runner, rows)
        train, dev = examples[:80], examples[80:]
        found = find_culprits(
            runner, train, diagnose_components(runner, train, "heads", 0.5).failed.tolist(), dev
        )

    def right(own):
        logits = [logits_of(own, example.context)[-1] for example in dev]
        return np.array(
            [(row[RED] > row[BLUE]) == (e.answer.text == " red") for row, e in zip(logits, dev, strict=True)]
        )

    before, after = right(model), right(folded(model, dict.fromkeys(found.components, 0)))
    assert found.diffuse
    assert found.components
    assert (found.flipped, found.broken) == ((after & ~before).sum(), (before & ~after).sum())


def test_without_dev_rows_some_train_rows_are_held_out():
    with running(planted(fault=0.5)) as runner:
        train = examples_of(runner, colours(30))
        found = find_culprits(runner, train, [example.answer.text == " red" for example in train], [])
        assert find_culprits(runner, train, [False] * 60, []).diffuse is None
    assert (found.components, found.rows, found.flipped) == ([FAULTY], 20, found.failing)


@pytest.mark.parametrize("carrier", [FAULTY, "L1.mlp"])
def test_the_part_that_carries_a_repair_is_found_among_idle_ones(carrier):
    model, rng = planted(fault=0.5), np.random.default_rng(0)
    gains = {f"L0N{n}": 3.0 for n in range(5, 15)}
    factors = {"L0.mlp": rounded(0.01 * rng.normal(size=(1, 48)), 0.01 * rng.normal(size=(64, 1)))}
    if carrier == FAULTY:
        gains[FAULTY] = 0.0
    else:
        fault = model.gpt_neox.layers[1].mlp.dense_4h_to_h.weight.data[:, 1:2].numpy()
        factors[carrier] = rounded(np.eye(48)[1:2], -fault)
    with running(model) as runner:
        examples = examples_of(runner, colours(16))
        found = find_patch_parts(runner, examples, Change(gains, LowRank(factors)))
        idle = find_patch_parts(runner, examples, Change({"L0N9": 2.0}))
    assert (found.total, found.right_before, found.right_after) == (12, 16, 32)
    assert (found.parts[0], found.carrying, found.undoings[0].right) == (carrier, 1, 16)
    assert TypeAdapter(type(found)).validate_json(TypeAdapter(type(found)).dump_json(found)) == found
    assert (idle.parts, idle.carrying) == ([], None)


def test_vocabulary_tokens_are_shown_only_where_they_stand_out():
    with running(planted()) as runner:
        lens, noise = Lens(runner), torch.randn(64, generator=torch.Generator().manual_seed(0))
        noise[2:4] = 0
        writes = torch.stack([torch.eye(64)[2], noise])
        runner.model.get_output_embeddings().weight.data[BLUE] = 0
        assert standing_out(runner, lens, writes) == [[" red"], []]


@pytest.mark.parametrize("kind", ["diagnosis", "repair"])
def test_a_result_saved_without_these_tests_still_displays(kind):
    result = rasteer.load(Path(__file__).parents[1] / "samples/format-1" / kind)
    diagnosis = getattr(result, "diagnosis", result)
    assert (diagnosis.sound, diagnosis.culprits) == (None, None)
    for shown in (report.text(result), report.page(result)):
        assert "no component is called sound" in " ".join(shown.split())
