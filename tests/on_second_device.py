"""Commands on the posing device. model/test_gpu.py runs this in a process of its own."""

import posing
import pytest
import torch
from accelerate import dispatch_model
from deployed import deployed_model, failures, traffic
from plain import QUICK, colour_rows
from tiny import save_tiny, tiny_model, tiny_tokenizer

import rasteer
from rasteer.exporters import reload, verifying

DEVICE = "posing:0"


@pytest.fixture(autouse=True)
def no_allocator(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), "llama")


@pytest.fixture(scope="module")
def rows():
    return colour_rows(tiny_model("llama"), tiny_tokenizer(), 30)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda tensor: tensor + torch.ones(2),
        lambda tensor: tensor + tensor.to("posing:1"),
        lambda tensor: torch.ones(2)[tensor.long()],
        lambda tensor: tensor.normal_(generator=torch.Generator()),
        lambda tensor: tensor.double(),
        lambda tensor: tensor.numpy(),
    ],
)
def test_the_device_refuses_what_a_gpu_would(mistake):
    with pytest.raises(posing.Refused):
        mistake(torch.ones(2, device=DEVICE))


def test_a_diagnosis_and_an_explanation_are_those_of_the_cpu(folder, rows):
    here, there = (rasteer.diagnose(folder, rows[:24], device=device) for device in ("cpu", DEVICE))
    assert there.scores.contribution == pytest.approx(here.scores.contribution, abs=1e-4)
    here, there = (rasteer.explain(folder, "1 yes", " red", device=device) for device in ("cpu", DEVICE))
    effects = [{cause["name"]: cause["effect"] for cause in side.before["causes"]} for side in (here, there)]
    assert effects[1] == pytest.approx(effects[0], abs=1e-4)


def test_gains_are_fitted_and_their_export_is_verified_there(folder, rows, tmp_path, monkeypatch):
    def logits_here(plan, request, tokens):
        model = reload.load(**request)
        assert model.device == torch.device(DEVICE)
        return reload.logits_of(model, tokens)

    result = rasteer.repair(folder, rows, method="fit", device=DEVICE, **QUICK | {"steps": 4})
    assert result.after.accuracy > result.before.accuracy + 0.2
    monkeypatch.setattr(verifying, "_logits_elsewhere", logits_here)
    assert rasteer.export(result.patch, "checkpoint", tmp_path / "out", device=DEVICE).verified


def test_a_bf16_model_over_two_devices_is_repaired_beside_its_traffic():
    model, tokenizer = deployed_model()
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "posing:0")
    places |= dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], "posing:1")
    split = dispatch_model(model.bfloat16(), places), tokenizer
    result = rasteer.repair(split, failures(6), traffic=traffic()[:60], max_kl=1.0, guard_tokens=256)
    on_cpu = rasteer.evaluate(deployed_model(), failures(20, seed=9), patch=result.patch, split="all")
    assert on_cpu.accuracy >= 0.9
