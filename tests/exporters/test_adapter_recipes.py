"""Adapters as people train them. The oracle is the model in training, before peft saved it."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from exporters.exporting import TOKENS, assert_holds_patch, load, logits, read_json, typed_patch, update_for
from huggingface_hub import constants as hub_constants
from plain import QUICK, chat_rows, colour_rows, running
from safetensors.torch import load_file, save_file
from tiny import CHAT_TEMPLATE, VOCABULARY, tiny_config, tiny_model, tiny_tokenizer

import rasteer
from rasteer import InputError, export
from rasteer.commands.shared.opening import opened, patch_caveats
from rasteer.config.shared import ModelOptions
from rasteer.model.execution.batching import Span, lay_out
from rasteer.model.loading import adapter_merging
from rasteer.model.loading.pretrained import load_model
from rasteer.patches.change import Change
from rasteer.patches.patch import new_patch

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.usefixtures("same_process"), pytest.mark.filterwarnings("ignore::UserWarning")]
BOTH = ["embed_tokens", "lm_head"]
NEW = [VOCABULARY, VOCABULARY + 1]


def saved(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    """By whether the embedding is tied to the head."""
    sizes = {"hidden_size": 64, "intermediate_size": 64}
    return {
        tied: saved(tiny_model("llama", tie_word_embeddings=tied, **sizes), tmp_path_factory.mktemp("base"))
        for tied in (True, False)
    }


@torch.no_grad()
def trained(model, folder, rows=None, **lora):
    torch.manual_seed(0)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    settings = {"task_type": "CAUSAL_LM", "r": 2, "target_modules": ["q_proj", "o_proj"]} | lora
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval()


def recorded_patch(model, base=None, **options):
    """With a record of the weights, as a repair's has. With a `base` to take the shapes from, an update."""
    with running(str(model), **options) as runner:
        change = Change(update=update_for(base).update) if base else Change({"L1H1": 2.0})
        return new_patch(runner, change, {"ship": "yes"})


def caveats_on(model, patch, **options):
    with opened(str(model), ModelOptions(**options), patch) as runner:
        return patch_caveats(runner, patch)


@pytest.mark.parametrize(
    ("tied", "rows", "lora"),
    [
        (True, None, {"target_modules": ["q_proj", "lm_head"]}),
        (True, None, {"target_modules": ["embed_tokens"]}),
        (True, None, {"target_modules": BOTH, "ensure_weight_tying": True}),
        (True, 380, {}),
        (True, 386, {"modules_to_save": BOTH}),
        (False, 448, {"modules_to_save": BOTH}),
        (True, 386, {"modules_to_save": ["embed_tokens"]}),
        (True, 386, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (False, 386, {"target_modules": ["q_proj", *BOTH]}),
        (True, 386, {"trainable_token_indices": NEW}),
        (True, 386, {"trainable_token_indices": {"embed_tokens": NEW}}),
        (False, 448, {"trainable_token_indices": {"embed_tokens": NEW}}),
    ],
    ids=str,
)
def test_an_adapter_on_the_vocabulary_goes_in_and_comes_out_whole(bases, tmp_path, tied, rows, lora):
    model = trained(load(bases[tied]), adapter := tmp_path / "adapter", rows, **lora)
    tokens = torch.cat([TOKENS, torch.tensor([[min(rows or VOCABULARY, 386) - 1, 7]])], dim=1)
    loaded = load_model(str(adapter), device="cpu")
    assert torch.allclose(loaded(tokens).logits, model(tokens).logits, atol=1e-4)
    with running(str(adapter), dtype="bfloat16") as runner:
        in_bf16 = runner.logits(lay_out([Span(tuple(tokens[0].tolist()), 0)], 0))
    assert (in_bf16 - model(tokens).logits[0]).norm() < 0.1 * in_bf16.norm()
    result = export(patch := typed_patch(adapter), "checkpoint", tmp_path / "out")
    assert result.verified
    assert_holds_patch(logits(load(result.path)), logits(model, patch), logits(model))


@pytest.mark.parametrize("lora", [{}, {"use_dora": True}], ids=str)
def test_in_bf16_an_adapter_acts_exactly_as_peft_serves_it(bases, tmp_path, lora):
    trained(load(bases[False]), tmp_path, **lora)
    base, ours = (load_model(str(folder), dtype="bfloat16") for folder in (bases[False], tmp_path))
    served, tokens = peft.PeftModel.from_pretrained(base, tmp_path), TOKENS.to(base.device)
    assert torch.equal(ours(tokens).logits, served(tokens).logits)


def test_an_unmerged_adapter_is_repaired_compared_and_exported(bases, tmp_path):
    model = trained(load(bases[False]), adapter := tmp_path / "adapter")
    rows, options = colour_rows(model, tiny_tokenizer()), QUICK | {"dtype": "bfloat16"}
    result = rasteer.repair(adapter, rows, method="fit", **options)
    assert result.repaired, result.message
    assert result.after.accuracy > result.before.accuracy + 0.2
    exported = export(result.patch, "lora", tmp_path / "out")
    assert (exported.verified, exported.caveats) == (True, [])
    rivals = rasteer.compare(adapter, rows, rows=["lora-plain", "ia3"], **options)
    assert {row.status for row in rivals.rows} == {"done"}
    assert rivals["lora-plain"].test.accuracy > result.before.accuracy


def test_a_merge_that_changes_the_model_is_refused(bases, tmp_path, monkeypatch):
    trained(load(bases[True]), tmp_path, target_modules=["lm_head"])
    monkeypatch.setattr(adapter_merging, "_untie", lambda model: None)
    with pytest.raises(InputError, match="peft's unmerged model"):
        load_model(str(tmp_path), device="cpu")


@pytest.mark.parametrize("lora", [{}, {"rows": 386, "modules_to_save": BOTH}], ids=str)
def test_an_adapter_on_a_4_bit_base_is_exported_with_the_plain_base(bases, tmp_path, lora):
    pytest.importorskip("bitsandbytes")
    plain = bases[False]
    packed = saved(load_model(str(plain), device="cpu", quantize="4bit"), tmp_path / "packed")
    trained(load(packed), adapter := tmp_path / "adapter", **lora)
    patch = recorded_patch(adapter, plain)
    with pytest.raises(InputError, match="unquantised base with --model"):
        export(patch, "checkpoint", tmp_path / "refused")
    if not lora:
        assert export(patch, "lora", tmp_path / "lora").notes == []
        released = replace(patch, model={key: patch.model[key] for key in ("name", "fingerprint")})
        assert export(released, "lora", tmp_path / "released", verify=False).notes == []
    (model := load(plain)).resize_token_embeddings(lora.get("rows"), mean_resizing=False)
    model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
    # Given a model that holds the adapter already, it must not add it again.
    for name, given in (("plain", plain), ("merged", saved(model, tmp_path / "mine"))):
        result = export(patch, "checkpoint", tmp_path / name, model=given)
        assert_holds_patch(logits(load(result.path)), logits(model, patch), logits(model))
        assert len(result.caveats) == (name == "merged")


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_an_adapter_s_template_and_end_of_turn_reach_its_exports(bases, tmp_path, has_tokenizer):
    base, template = shutil.copytree(bases[False], tmp_path / "base"), CHAT_TEMPLATE.replace("<|end|>", "<s>")
    (base / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    trained(load(base), adapter := tmp_path / "adapter")
    if has_tokenizer:
        tiny_tokenizer().save_pretrained(adapter)
    (adapter / "chat_template.jinja").write_text(template)
    assert "<s>" in rasteer.preview(adapter, chat_rows(10)).to_dict()["rows"][0]["prompt"]
    for format in ("checkpoint", "lora"):
        result = export(typed_patch(adapter), format, tmp_path / format)
        assert "stops at <s>" in result.verification
        assert not (result.path / "chat_template.json").exists()
        names = {"transformers": transformers, "peft": peft}
        exec(result.usage, names)
        written = names["model"].generate(TOKENS, max_new_tokens=5, sequence_bias={(2,): 1e4})
        assert written[0, TOKENS.shape[1] :].tolist() == [2]
        assert transformers.AutoTokenizer.from_pretrained(result.path).chat_template == template
    assert "--chat-template" in result.summary()


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory):
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(
        text_config=tiny_config("qwen3_5_text").to_dict(), vision_config=tower
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(tiny_model("qwen3_5_text").model.state_dict())
    return saved(model, tmp_path_factory.mktemp("multimodal"))


@pytest.mark.parametrize("loader", ["AutoModelForCausalLM", "AutoModelForImageTextToText"])
def test_a_model_with_two_classes_takes_and_gives_adapters_for_either(multimodal, tmp_path, loader):
    def base():
        return getattr(transformers, loader).from_pretrained(multimodal)

    model = trained(base(), adapter := tmp_path / "adapter")
    patch = recorded_patch(adapter, multimodal)
    assert torch.allclose(logits(load_model(str(adapter), device="cpu")), logits(model), atol=1e-4)
    results = [export(patch, format, tmp_path / format) for format in ("lora", "checkpoint")]
    assert [(result.verified, result.caveats) for result in results] == [(True, [])] * 2
    exported = peft.PeftModel.from_pretrained(base(), results[0].path, strict_adapter_check="error")
    assert_holds_patch(logits(exported), logits(model, patch), logits(model))
    for format in ("lora", "ia3"):
        patch = typed_patch(multimodal)
        path = export(patch, format, tmp_path / f"plain-{format}", verify=False).path
        for exported in (peft.PeftModel.from_pretrained(base(), path), load_model(str(path), device="cpu")):
            assert_holds_patch(logits(exported), logits(base(), patch), logits(base()))


def test_an_adapter_on_the_first_layer_alone_is_other_weights(bases, tmp_path):
    base = saved(tiny_model("llama", num_hidden_layers=4), tmp_path / "base")
    model = trained(load(base), adapter := tmp_path / "adapter", layers_to_transform=[0])
    mine = saved(model.merge_and_unload(), tmp_path / "merged")
    on_base, on_adapter = recorded_patch(base), recorded_patch(adapter)
    pairs = [(on_base, adapter), (on_base, mine), (on_adapter, base), (on_adapter, mine), (on_base, base)]
    for number, (patch, target) in enumerate(pairs):
        result = export(patch, "lora", tmp_path / str(number), model=target, verify=False)
        shown = (result.summary(), (result.path / "README.md").read_text(), str(caveats_on(target, patch)))
        assert ["weights differ" in text for text in shown] == [number < 3] * 3
        assert result.ship == ("review" if number < 3 else "yes")
    assert caveats_on(adapter, on_adapter, dtype="bfloat16") == []


def test_a_patch_on_its_own_lora_export_says_that_it_acts_twice(bases, tmp_path):
    patch = typed_patch(bases[False])
    once = export(patch, "lora", tmp_path / "once", verify=False).path
    later = export(typed_patch(once, {"L0H0": 2.0}), "lora", tmp_path / "later", verify=False).path
    twice = export(patch, "checkpoint", tmp_path / "twice", model=once, verify=False)
    for text in (*caveats_on(once, patch), *caveats_on(later, patch), twice.summary()):
        assert "acts twice" in text
    assert "acts twice" in (twice.path / "README.md").read_text()


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_later_patch_records_the_revision_that_was_loaded(tmp_path, monkeypatch, has_adapter):
    repository, old, new = tmp_path / "hub/models--someone--tiny", "a" * 40, "b" * 40
    for seed, commit in enumerate((old, new)):
        saved(tiny_model("llama", seed), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(old)
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
    name = "someone/tiny"
    if has_adapter:
        trained(load(name), name := str(tmp_path / "adapter"))
    first = recorded_patch(name)
    (repository / "refs/main").write_text(new)
    with opened(name, ModelOptions(), first) as runner:
        second = new_patch(runner, Change({"L0H0": 2.0}), {})
    assert (second.model["revision"], caveats_on(name, second)) == (old, [])
    result = export(second, "lora", tmp_path / "out", verify=False)
    assert (f"revision={old!r}" in result.usage, result.caveats) == (True, [])


def test_mxfp4_experts_are_unpacked_for_gradients_and_stay_packed_in_a_checkpoint(tmp_path):
    folder = saved(tiny_model("gpt_oss", intermediate_size=32), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.full((experts, outputs, inputs // 32), 123, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = read_json(folder / "config.json") | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    model = load_model(str(folder), device="cpu")
    model(TOKENS).logits[..., 9].sum().backward()
    assert model.model.layers[0].mlp.experts.down_proj.grad.abs().sum() > 0
    result = export(recorded_patch(folder), "checkpoint", tmp_path / "out")
    assert (result.verified, result.caveats) == (True, [])
    assert load_file(result.path / "model.safetensors").keys() == tensors.keys()
