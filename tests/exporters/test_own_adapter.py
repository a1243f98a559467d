"""A peft adapter's folder as the model."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from exporters.exporting import assert_holds_patch, load, logits, read_json, update_for
from plain import QUICK, chat_rows, colour_rows, merged, running
from tiny import CHAT_TEMPLATE, save_tiny, tiny_tokenizer

import rasteer
from rasteer import InputError, export

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.usefixtures("same_process")
PATTERNS = {"rank_pattern": {"q_proj": 1}, "alpha_pattern": {"down_proj": 1}, "use_rslora": True}


def save_adapter(base, folder, config=None, **settings):
    """Returns the base with the adapter merged by peft."""
    torch.manual_seed(0)
    lora = {"r": 2, "lora_alpha": 3, "target_modules": "all-linear", "init_lora_weights": False}
    model = peft.get_peft_model(load(base), config or peft.LoraConfig(**lora | settings))
    model.save_pretrained(folder)
    return model.merge_and_unload().eval()


def patch_on(base, adapter):
    return replace(update_for(base, L0N3=2.0, L1H1=0.5), model={"name": str(adapter)})


def test_a_repair_on_top_is_previewed_measured_checked_and_exported(source, tmp_path, caplog):
    model = save_adapter(source, adapter := tmp_path / "adapter")
    with running(str(adapter)) as runner:
        assert torch.allclose(logits(runner.model), logits(model), atol=1e-5)
    assert rasteer.preview(adapter, chat_rows(10)).rows == rasteer.preview(source, chat_rows(10)).rows
    rows = colour_rows(model, tiny_tokenizer(), 30)
    result = rasteer.repair(adapter, rows, **QUICK | {"method": "fit", "guard_tokens": 128, "steps": 5})
    assert (result.repaired, result.patch.model["name"]) == (True, str(adapter))
    assert rasteer.check(result.patch, text=["I like football."]).model == str(adapter)
    exported = export(result.patch, "lora", tmp_path / "both")
    assert (exported.verified, f"holds {adapter} too" in exported.description) == (True, True)
    assert rasteer.evaluate(exported.path, rows).accuracy == result.after.accuracy
    assert "differ from" not in caplog.text


@pytest.mark.parametrize(("family", "settings"), [("llama", PATTERNS), ("gpt2", {"fan_in_fan_out": True})])
def test_a_lora_and_a_checkpoint_hold_both(tmp_path, family, settings):
    base = save_tiny(tmp_path / "base", family)
    model, patch = save_adapter(base, tmp_path / "own", **settings), patch_on(base, tmp_path / "own")
    results = [
        export(patch, format, tmp_path / f"as-{format}") for format in ("lora", "checkpoint", "gguf-lora")
    ]
    assert [result.verified for result in results] == [True] * 3
    assert read_json(tmp_path / "as-lora/adapter_config.json")["base_model_name_or_path"] == str(base)
    for exported in (peft.PeftModel.from_pretrained(load(base), results[0].path), load(results[1].path)):
        assert_holds_patch(logits(exported), logits(merged(model, patch)), logits(model))


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
        {"config": peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[], init_ia3_weights=False)},
    ],
)
def test_any_other_adapter_goes_into_a_checkpoint_and_into_no_lora(source, tmp_path, settings):
    model, patch = save_adapter(source, tmp_path / "own", **settings), patch_on(source, tmp_path / "own")
    exported = load(export(patch, "checkpoint", tmp_path / "out").path)
    assert_holds_patch(logits(exported), logits(merged(model, patch)), logits(model))
    with pytest.raises(InputError, match=r"not a plain LoRA.*--format checkpoint"):
        export(patch, "lora", tmp_path / "lora")


def test_the_adapter_s_own_template_is_used_and_exported(source, tmp_path):
    save_adapter(source, adapter := tmp_path / "own")
    tiny_tokenizer(chat_template="Mine: " + CHAT_TEMPLATE).save_pretrained(adapter)
    patch = patch_on(source, adapter)
    exports = [
        export(patch, format, tmp_path / format, verify=False).path for format in ("lora", "checkpoint")
    ]
    for model in (adapter, *exports):
        assert rasteer.preview(model, chat_rows(10)).to_dict()["rows"][0]["prompt"].startswith("Mine: ")


def test_an_adapter_stays_apart_from_a_quantised_base(source, tmp_path):
    model = save_adapter(source, tmp_path / "own", lora_alpha=30)
    with running(str(tmp_path / "own"), quantize="8bit") as runner:
        distances = [(logits(runner.model) - logits(own)).norm() for own in (model, load(source))]
    assert distances[0] < distances[1] / 2


def test_neither_the_adapter_nor_its_base_is_written_over(source, tmp_path):
    save_adapter(source, tmp_path / "own")
    for output in (tmp_path / "own", source / "inside"):
        with pytest.raises(InputError, match="overlaps"):
            export(patch_on(source, tmp_path / "own"), "lora", output, force=True)


def test_a_relative_base_is_found_beside_the_adapter(source, tmp_path):
    shutil.copytree(source, tmp_path / "my-base")
    model, file = save_adapter(source, tmp_path / "own"), tmp_path / "own/adapter_config.json"
    file.write_text(json.dumps(read_json(file) | {"base_model_name_or_path": "./my-base"}))
    with running(str(tmp_path / "own")) as runner:
        assert torch.allclose(logits(runner.model), logits(model), atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": None}, "must name its base"),
        ({"base_model_name_or_path": "./moved"}, "was made on ./moved"),
        ({"r": 5}, "does not fit its base"),
        ({"target_modules": ["q_proj"]}, "does not fit its base"),
        ({"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 4}, "one that changes weights"),
    ],
)
def test_an_adapter_that_cannot_be_loaded_whole_is_refused(source, tmp_path, changes, message):
    save_adapter(source, tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(read_json(file) | changes))
    with pytest.raises(InputError, match=message):
        rasteer.generate(tmp_path, "x")
