import numpy as np
import pytest
from exporters.exporting import typed_patch, update_for
from tiny import FAMILIES, save_tiny, tiny_model
from transformers import AutoTokenizer

from rasteer import InputError, RasteerError, export
from rasteer.exporters.gguf import lora
from rasteer.exporters.gguf.names import ARCHITECTURES
from rasteer.exporters.llama_cpp import VARIABLE

gguf = pytest.importorskip("gguf")


@pytest.mark.parametrize(
    "family", [family for family in (*FAMILIES, "gemma3n_text") if family in ARCHITECTURES]
)
def test_the_file_is_what_llama_cpp_reads_and_needs_no_llama_cpp(tmp_path, monkeypatch, family):
    monkeypatch.delenv(VARIABLE, raising=False)
    patch = update_for(save_tiny(tmp_path / "source", family))
    reader = gguf.GGUFReader(export(patch, "gguf-lora", tmp_path / "fix.gguf", verify=False).path)
    fields = {name: field.contents() for name, field in reader.fields.items()}
    assert fields["general.architecture"] == ARCHITECTURES[family]
    assert (fields["general.type"], fields["adapter.type"], fields["adapter.lora.alpha"]) == (
        "adapter",
        "lora",
        0,
    )
    assert reader.fields["adapter.lora.alpha"].types == [gguf.GGUFValueType.FLOAT32]
    expected = {
        f"blk.{site[1]}.{'ffn_down' if 'mlp' in site else 'attn_output'}.weight.lora_{part}": tensor
        for site, factors in patch.update.factors.items()
        for part, tensor in zip("ab", factors, strict=True)
    }
    assert {tensor.name for tensor in reader.tensors} == expected.keys()
    assert all(np.array_equal(tensor.data, expected[tensor.name]) for tensor in reader.tensors)


def test_a_mixture_of_gemma_4_is_adapted_beside_its_experts(tmp_path):
    result = export(
        update_for(save_tiny(tmp_path / "source", "gemma4_moe")), "gguf-lora", tmp_path / "fix.gguf"
    )
    assert {tensor.name.split(".")[2] for tensor in gguf.GGUFReader(result.path).tensors} == {
        "attn_output",
        "ffn_down",
    }


def test_every_architecture_is_one_that_gguf_knows():
    assert set(ARCHITECTURES.values()) <= set(gguf.MODEL_ARCH_NAMES.values())


def test_an_unknown_family_names_the_other_ways(tmp_path):
    with pytest.raises(InputError, match=r"for opt models\. Export with --format gguf"):
        export(typed_patch(save_tiny(tmp_path / "source", "opt")), "gguf-lora", tmp_path / "fix.gguf")


@pytest.mark.parametrize(("dtype", "kind"), [(None, "F32"), ("fp16", "F16"), ("bf16", "BF16")])
def test_the_file_is_read_back_to_verify_it(source, tmp_path, dtype, kind):
    result = export(update_for(source, L0N3=2.0), "gguf-lora", tmp_path / "fix.gguf", dtype=dtype)
    assert (result.verified, result.dtype) == (True, kind)


def test_a_wrong_adapter_is_not_kept(source, tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "narrowed", lambda tensor, dtype, name: 0.8 * tensor)
    with pytest.raises(RasteerError, match="failed verification"):
        export(update_for(source), "gguf-lora", tmp_path / "fix.gguf")
    assert not any(tmp_path.iterdir())


def test_a_modelfile_is_written_beside_it_and_never_over_another(source, tmp_path):
    def write():
        return export(update_for(source), "gguf-lora", tmp_path / "my fix.gguf", verify=False, force=True)

    assert write().beside == write().beside == [tmp_path / "Modelfile"]
    assert 'ADAPTER "./my fix.gguf"' in (tmp_path / "Modelfile").read_text().splitlines()
    (tmp_path / "Modelfile").write_text("FROM mine")
    assert "my fix.Modelfile" in write().summary()
    (tmp_path / "my fix.Modelfile").write_text("FROM mine")
    assert "No Modelfile" in write().notes[0]
    assert [file.read_text() for file in tmp_path.glob("*Modelfile")] == ["FROM mine"] * 2


@pytest.mark.real
def test_llama_cpp_gives_the_patched_logits(tools, tmp_path):
    """GPT-2's weights are stored transposed. The converter knows only real tokenizers."""
    tiny_model("gpt2", vocab_size=50257, n_inner=None, n_ctx=256).save_pretrained(
        source := tmp_path / "source"
    )
    AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(source)
    patch, output = update_for(source, L0N3=2.0, L1H1=0.5), tmp_path / "a, b" / "fix.gguf"
    result = export(patch, "gguf-lora", output, llama_cpp=tools.folders[0])
    assert (result.verified, "run by llama.cpp" in result.verification) == (True, True)
    assert result.largest_logit_difference < 0.02 * result.largest_logit_change
