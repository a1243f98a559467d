import json

import httpx
import pytest
import torch
import transformers
from huggingface_hub import errors
from plain import QUICK, colour_rows, logits_of, patch_of, running
from tiny import save_tiny, tiny_model, tiny_tokenizer

import rasteer
from rasteer import InputError
from rasteer.model.execution.kernels import differentiable_4bit
from rasteer.model.loading.pretrained import explained_failures, load_model
from rasteer.patches.change import Change
from rasteer.patches.patch import new_patch


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model("llama", hidden_size=64, intermediate_size=128).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def rows(folder):
    return colour_rows(load_model(str(folder), device="cpu"), tiny_tokenizer())


@pytest.mark.parametrize(
    "options",
    [{"quantize": "4bit"}, {"quantize": "8bit"}, {"dtype": "bfloat16"}, {"dtype": "float16"}],
    ids=str,
)
def test_a_smaller_model_is_repaired_and_its_patch_fits_the_full_one(folder, rows, options, caplog):
    result = rasteer.repair(folder, rows, device="cpu", **options, **QUICK | {"steps": 6})
    assert result.after.accuracy > result.before.accuracy + 0.2
    assert rasteer.evaluate(folder, rows, patch=result.patch).accuracy > result.before.accuracy
    assert "weights differ" not in caplog.text


def test_offloaded_layers_give_the_same_diagnosis_and_a_repair(folder, rows, tmp_path):
    places = {"model.layers.1": "disk", "lm_head": "disk"}
    places |= dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map=places, offload_folder=tmp_path
    )
    assert model.lm_head.weight.is_meta
    offloaded, whole = (rasteer.diagnose(source, rows, top=0).scores for source in (model, folder))
    assert offloaded.contribution == pytest.approx(whole.contribution, abs=1e-4)
    assert (offloaded.right == whole.right).mean() > 0.99
    assert rasteer.repair(model, rows, **QUICK).repaired


def test_a_fine_tuned_model_gets_a_warning(caplog):
    model = tiny_model("llama")
    with running(model) as runner:
        patch = new_patch(runner, Change({"L0H0": 2.0}), {})
    with patch.applied(model.half().bfloat16()):
        assert "weights differ" not in caplog.text
    model.model.layers[1].self_attn.v_proj.weight.data += 0.004
    with patch.applied(model):
        assert "weights differ" in caplog.text


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    folder, mark = save_tiny(tmp_path / "custom"), tmp_path / "ran"
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder / "own.py").write_text(
        "import pathlib\nimport transformers\n"
        f"pathlib.Path({str(mark)!r}).touch()\n"
        "class Config(transformers.GPT2Config):\n    model_type = 'own'\n"
        "class Model(transformers.GPT2LMHeadModel):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="--trust-remote-code"):
        rasteer.generate(folder, "x")
    assert not mark.exists()
    assert rasteer.generate(folder, "x", trust_remote_code=True, max_new_tokens=2).text
    assert mark.exists()


def response(status):
    return httpx.Response(status, request=httpx.Request("GET", "http://localhost/model"))


@pytest.mark.parametrize(
    ("cause", "remedy"),
    [
        (errors.GatedRepoError("no", response=response(403)), "Accept its licence"),
        (errors.RepositoryNotFoundError("no", response=response(404)), "Check the spelling"),
        (errors.LocalEntryNotFoundError("no"), "not in the local cache"),
    ],
)
def test_hub_failures_name_the_remedy(cause, remedy):
    with pytest.raises(InputError, match=remedy), explained_failures("someone/model"):
        raise OSError("transformers wraps it") from cause


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "damaged|valid JSON"),
        (lambda f: (f / "model.safetensors").unlink(), "model.safetensors"),
        (lambda f: (f / "model.safetensors").write_bytes(b"short"), "damaged"),
        (lambda f: [file.unlink() for file in f.glob("tokenizer*")], "tokenizer"),
    ],
)
def test_a_damaged_folder_is_bad_input(tmp_path, damage, message):
    damage(save_tiny(tmp_path))
    with pytest.raises(InputError, match=message):
        rasteer.generate(tmp_path, "x")


@pytest.mark.parametrize(
    "options", [{"device": "cuda:99"}, {"device": "abacus"}, {"dtype": "int3"}, {"quantize": 5}]
)
def test_bad_loading_options_are_named(folder, options):
    with pytest.raises(InputError, match=str(*options.values())):
        rasteer.generate(folder, "x", **options)


def test_a_peft_adapter_on_the_projections_is_read_through():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["o_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama"), config).eval()
    with running(model) as runner, patch_of(L0H1=2.0).applied(model):
        assert runner.shape.heads == (4, 4)
        steered = logits_of(model, (5, 6, 7))
    with patch_of(L0H1=2.0).applied(merged := model.merge_and_unload()):
        assert torch.allclose(logits_of(merged, (5, 6, 7)), steered, atol=1e-4)


@pytest.mark.parametrize("has_run", [False, True])
def test_a_4_bit_model_has_the_gradient_of_its_unpacked_weights_on_any_cpu(folder, has_run):
    model, plain = (load_model(str(folder), device="cpu", quantize="4bit") for _ in range(2))
    plain.dequantize().float()
    if has_run:
        logits_of(model, (5, 6, 7))  # Some CPUs repack the weights here.
    inputs = torch.randn(1, 5, 64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    attributes = [set(vars(module)) for module in model.modules()]
    with differentiable_4bit(model):
        logits_of(model, (5, 6, 7))
        ours, theirs = (
            torch.autograd.grad(own(inputs_embeds=inputs).logits[..., 9].sum(), inputs)[0]
            for own in (model, plain)
        )
    assert (ours - theirs).norm() < (0.05 if has_run else 1e-3) * theirs.norm()
    assert [set(vars(module)) for module in model.modules()] == attributes


def test_a_4_bit_model_that_has_already_run_is_repaired(folder, rows):
    model = load_model(str(folder), device="cpu", quantize="4bit")
    logits_of(model, (5, 6, 7))
    result = rasteer.repair(model, rows, **QUICK | {"steps": 6})
    assert result.after.accuracy > result.before.accuracy + 0.2
