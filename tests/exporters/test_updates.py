"""Patches with a low-rank update. test_families.py reloads one for every family."""

import peft
import pytest
import torch
from exporters.exporting import assert_holds_patch, load, logits, read_json, tensors_in, update_for
from plain import low_rank_patch, merged
from tiny import save_tiny
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from rasteer import InputError, Patch, export


def test_ia3_refuses_an_update_and_names_lora(source, tmp_path):
    with pytest.raises(InputError, match="--format lora"):
        export(update_for(source), "ia3", tmp_path / "out")
    assert not any(tmp_path.iterdir())


def test_a_checkpoint_carries_its_patch_where_no_server_takes_it_for_weights(source, tmp_path, same_process):
    patch = update_for(source, L0N3=2.0)
    patch.save(tmp_path / "run/patch.json")
    result = export(tmp_path / "run", "checkpoint", tmp_path / "out")
    assert result.verified
    assert tensors_in(result.path).keys() == tensors_in(source).keys()
    assert Patch.load(next(result.path.glob("rasteer-patch-*.json"))).id == patch.id
    assert "an update of rank up to 3 to 3 projections" in (result.path / "README.md").read_text()


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_the_lora_of_an_update_is_the_patch_s_own_numbers_once(tmp_path, same_process, family):
    patch = update_for(source := save_tiny(tmp_path / "source", family))
    result = export(patch, "lora", tmp_path / "out")
    tensors, config = tensors_in(result.path).values(), read_json(result.path / "adapter_config.json")
    assert (result.verified, result.dtype, result.rank) == (True, "float16", 3)
    assert sum(tensor.nbytes for tensor in tensors) == 2 * patch.update.size
    assert not list(result.path.glob("rasteer-patch-*"))
    assert config["rank_pattern"] == config["alpha_pattern"] != {}
    model = load(source)
    base, patched = logits(model), logits(merged(model, patch))
    assert_holds_patch(logits(peft.PeftModel.from_pretrained(model, result.path)), patched, base)
    assert_holds_patch(logits(load(result.path)), patched, base)


@pytest.mark.parametrize(("neurons", "rank"), [(4, 5), (31, 32), (40, 32)])
def test_gains_and_an_update_add_their_ranks_up_to_the_hidden_size(source, tmp_path, neurons, rank):
    gains = {f"L0N{n}": 0.5 for n in range(neurons)}
    patch = low_rank_patch(load(source), rank=1, **gains)
    result, model = export(patch, "lora", tmp_path / "out", model=source, verify=False), load(source)
    assert (result.rank, result.dtype) == (rank, "float32")
    assert_holds_patch(logits(load(result.path)), logits(merged(model, patch)), logits(model))


def test_only_an_update_without_gains_exports_from_a_4_bit_base(source, tmp_path, same_process):
    pytest.importorskip("bitsandbytes")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, device_map={"": "cpu"})
    model.save_pretrained(folder := tmp_path / "quantised")
    for format in ("lora", "gguf-lora"):
        assert export(update_for(source), format, tmp_path / format, model=folder).verified
    with pytest.raises(InputError, match=r"is quantised.*--format lora"):
        export(update_for(source), "checkpoint", tmp_path / "out", model=folder)
    with pytest.raises(InputError, match=r"is quantised.*quantise the export\.$"):
        export(update_for(source, L0N3=2.0), "lora", tmp_path / "out", model=folder)
