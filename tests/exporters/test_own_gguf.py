"""A GGUF file as the model."""

from dataclasses import replace

import pytest
import torch
from exporters.exporting import load, update_for
from exporters.test_own_adapter import save_adapter
from plain import QUICK, chat_rows, colour_rows, logits_of, low_rank_patch, merged, running
from tiny import tiny_tokenizer
from tiny_gguf import write_gguf

import rasteer
from rasteer import InputError, export
from rasteer.model.loading.pretrained import load_model, load_tokenizer

TOKENS = range(5, 280, 11)
ROPE = {"rope_freqs.weight": [1, 1, 2, 8, 8, 8, 8, 8]}


def patch_on(file, model):
    return replace(low_rank_patch(model, L0N3=2.0, L1H1=0.5), model={"name": str(file)})


@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0"])
def test_the_weights_are_the_file_s_whatever_lies_beside_it(tmp_path, kind):
    model = write_gguf(file := tmp_path / "sha256-0123", kind)
    tiny_tokenizer(chat_template="Another model's").save_pretrained(tmp_path)
    with running(str(file)) as runner:
        assert torch.allclose(logits_of(runner.model, TOKENS), logits_of(model, TOKENS), atol=1e-4)
    row = rasteer.preview(file, chat_rows(10)).to_dict()["rows"][0]
    assert (row["prompt"].endswith("<|start|>assistant\n"), row["answer"]) == (True, "red<|end|>")


def test_a_repair_is_exported_as_an_adapter_for_the_same_file(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    model = write_gguf(file := tmp_path / "my model.gguf")
    rows = colour_rows(model, load_tokenizer(str(file)), 30)
    result = rasteer.repair(file.name, rows, **QUICK | {"method": "fit", "guard_tokens": 128, "steps": 5})
    assert (result.repaired, result.patch.model["name"]) == (True, str(file))
    assert rasteer.evaluate(file, rows, patch=result.patch).accuracy == result.after.accuracy
    assert rasteer.check(result.patch, text=["i like football"]).model == str(file)
    exported = export(result.patch, "gguf-lora", "out/fix.gguf")
    assert (exported.verified, f"-m '{file}'" in exported.usage) == (True, True)
    assert 'FROM "./../my model.gguf"' in (tmp_path / "out/Modelfile").read_text()
    assert "differ from" not in caplog.text
    with pytest.raises(InputError, match="GGUF adapter, not a whole model"):
        rasteer.generate(exported.path, "x")


def test_other_formats_work_or_are_refused(tmp_path, same_process):
    model = write_gguf(file := tmp_path / "model.gguf")
    patch = patch_on(file, model)
    folder = export(patch, "checkpoint", tmp_path / "out").path
    assert torch.allclose(logits_of(load(folder), TOKENS), logits_of(merged(model, patch), TOKENS), atol=1e-4)
    assert rasteer.preview(folder, chat_rows(10)).rows == rasteer.preview(file, chat_rows(10)).rows
    with pytest.raises(InputError, match="must be gguf, gguf-lora or checkpoint"):
        export(patch, "lora", tmp_path / "lora")
    with pytest.raises(InputError, match="overlaps the source"):
        export(patch, "gguf-lora", file, force=True)
    write_gguf(file, extra=ROPE)
    scaled = export(patch, "checkpoint", tmp_path / "scaled").path
    expected = logits_of(merged(load_model(str(file), device="cpu"), patch), TOKENS)
    assert torch.allclose(logits_of(load(scaled), TOKENS), expected, atol=1e-4)
    assert not torch.allclose(logits_of(load(folder), TOKENS), expected, atol=0.1)


@pytest.mark.parametrize(
    ("contents", "reason"),
    [
        ({"extra": {"blk.0.attn_q_norm.weight": [1.0] * 16}}, "leaves out some of its tensors"),
        ({"extra": {"blk.0.attn_q.bias": [1.0] * 64}}, "no tensor of the right name"),
        ({"extra": {"rope_freqs.weight": [1.0] * 4}}, "do not fit 16 rotated channels"),
        ({"settings": {"feed_forward_length": 32}}, "right name and shape"),
        ({"settings": {"rope.dimension_count": 8}}, "llama.rope.dimension_count = 8"),
        ({"settings": {"attention.causal": False}}, "llama.attention.causal = False"),
        ({"settings": {"logit_scale": 2.0}}, "llama.logit_scale = 2.0"),
        ({"settings": {"rope.scaling.type": "new"}}, "llama.rope.scaling.type = 'new'"),
        ({"settings": {"block_count": 0}}, "no count as llama.block_count"),
    ],
)
def test_a_file_that_would_load_as_another_model_is_refused(tmp_path, contents, reason):
    write_gguf(tmp_path / "model.gguf", **contents)
    with pytest.raises(InputError, match=f"{reason}.*Give the Hugging Face model"):
        load_model(str(tmp_path / "model.gguf"))


@pytest.mark.parametrize("kept", [0, 4, 300, -3000])
def test_a_cut_file_is_bad_input(tmp_path, kept):
    write_gguf(file := tmp_path / "model.gguf")
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"model\.gguf"):
        rasteer.generate(file, "x")


@pytest.mark.parametrize(
    "contents",
    [
        {"extra": ROPE},
        {"extra": ROPE, "settings": {"rope.scaling.factor": 2.0, "rope.scaling.attn_factor": 1.5}},
        {"settings": {"rope.scale_linear": 4.0, "expert_count": 0}},
        {
            "settings": {
                "rope.scaling.type": "yarn",
                "rope.scaling.factor": 4.0,
                "rope.scaling.attn_factor": 1.2,
            }
        },
        {"settings": {"rope.scaling.type": "none", "rope.scaling.factor": 4.0, "rope.freq_base": 50.0}},
    ],
)
def test_llama_cpp_agrees_on_how_positions_are_scaled(tools, tmp_path, contents):
    plain = write_gguf(file := tmp_path / "model.gguf", "F32", **contents)
    tokens, served = tools.logits(file, "the old lighthouse keeper", tmp_path)
    errors = [
        abs(logits_of(model, tokens)[-1].numpy() - served).max()
        for model in (load_model(str(file), device="cpu"), plain)
    ]
    assert errors[0] < 0.001 < 0.01 < errors[1]


def test_llama_cpp_runs_the_adapter_on_the_quantised_file(tools, tmp_path):
    model = write_gguf(file := tmp_path / "model.gguf", extra=ROPE)
    result = export(patch_on(file, model), "gguf-lora", tmp_path / "fix.gguf", llama_cpp=tools.folders[0])
    assert (result.verified, "run by llama.cpp" in result.verification) == (True, True)


def test_llama_cpp_runs_a_gguf_lora_that_holds_a_lora_of_every_projection(tools, tmp_path):
    write_gguf(file := tmp_path / "model.gguf", "F32").save_pretrained(base := tmp_path / "base")
    model = save_adapter(base, tmp_path / "own")
    patch = replace(update_for(base, L0N3=2.0), model={"name": str(tmp_path / "own")})
    both = export(patch, "gguf-lora", tmp_path / "both.gguf", verify=False).path
    tokens, served = tools.logits(file, "the old lighthouse keeper", tmp_path, both)
    assert abs(logits_of(merged(model, patch), tokens)[-1].numpy() - served).max() < 0.01
