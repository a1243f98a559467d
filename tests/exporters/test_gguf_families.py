"""Each family, as llama.cpp's own converter writes it and as llama.cpp runs it."""

import os
from dataclasses import replace

import pytest
import torch
from converted import SHAPES, convert_all
from plain import logits_of, low_rank_patch, merged

from rasteer import InputError, export
from rasteer.exporters.llama_cpp import VARIABLE, find_llama_cpp
from rasteer.model.loading.pretrained import load_config, load_model, load_tokenizer

pytestmark = pytest.mark.skipif(not os.environ.get(VARIABLE), reason=f"needs llama.cpp in {VARIABLE}")
ADAPTER_ONLY = ["mistral-small-3", "gemma-4", "granite-4", "granite-4-h", "granite-4-h-moe", "gpt-oss"]
REFUSED = [*ADAPTER_ONLY, "mixtral"]
PROMPT = "The old lighthouse keeper climbed the stairs"


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    return folder, convert_all(find_llama_cpp(), folder)


def assert_served_as(served, tokens, patched, base):
    expected = logits_of(patched, tokens)[-1].numpy()
    effect = abs(expected - logits_of(base, tokens)[-1].numpy()).max()
    assert abs(served - expected).max() < 0.05 * effect


@pytest.mark.parametrize("name", [name for name in SHAPES if name not in REFUSED])
def test_a_file_loads_as_the_model_that_it_was_made_from(converted, name):
    folder, models = converted
    loaded = load_model(str(folder / f"{name}.gguf"), device="cpu")
    # Past 256 tokens, longrope takes its other factors.
    for tokens in (range(5, 380, 9), range(5, 305))[: 2 if "phi" in name else 1]:
        assert torch.allclose(logits_of(loaded, tokens), logits_of(models[name], tokens), atol=1e-4)


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_file_is_refused_with_the_way_round(converted, name):
    for load in (load_model, load_tokenizer, lambda file: load_config(file, None, False)):
        with pytest.raises(InputError, match=rf"{name}\.gguf: transformers cannot.*Hugging Face model"):
            load(str(converted[0] / f"{name}.gguf"))


@pytest.mark.parametrize("name", [*ADAPTER_ONLY, "qwen3.5", "qwen3.5-moe"])
def test_llama_cpp_runs_a_gguf_lora_with_the_user_s_own_lora_in_it(converted, tools, tmp_path, name):
    peft, folder = pytest.importorskip("peft"), converted[0]
    torch.manual_seed(0)
    targets = r"(?!.*vision).*(self_attn\.[qkvo]|\.mlp\.(gate|up|down))_proj"
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=targets, init_lora_weights=False)
    tuned = peft.get_peft_model(load_model(str(folder / name), device="cpu"), config)
    tuned.save_pretrained(tmp_path / "tuned")
    tuned = tuned.merge_and_unload()
    patch = replace(low_rank_patch(tuned), model={"name": str(tmp_path / "tuned")})
    adapter = export(patch, "gguf-lora", tmp_path / "fix.gguf", verify=False).path
    tokens, served = tools.logits(folder / f"{name}.gguf", PROMPT, tmp_path, adapter)
    assert_served_as(served, tokens, merged(tuned, patch), tuned)


@pytest.mark.parametrize("name", ["gpt2", "phi-4-mini", "qwen3.5"])
def test_llama_cpp_runs_a_merged_file(converted, tools, tmp_path, name):
    folder, models = converted
    patch = replace(low_rank_patch(models[name], L0N3=2.0), model={"name": str(folder / f"{name}.gguf")})
    result = export(patch, "gguf", tmp_path / "fixed.gguf")
    tokens, served = tools.logits(result.path, PROMPT, tmp_path)
    assert_served_as(served, tokens, merged(models[name], patch), models[name])
    assert result.verified
    assert any("--ctx-size 256" in note for note in result.notes) == ("phi" in name)
