"""A copy of the user's own GGUF file, with the patch folded in."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from exporters.test_own_gguf import ROPE, TOKENS, patch_on
from plain import logits_of, merged
from tiny_gguf import write_gguf

from rasteer import InputError, RasteerError, export
from rasteer.exporters.gguf import merged as gguf_merged
from rasteer.exporters.llama_cpp import VARIABLE, LlamaCpp
from rasteer.model.loading.pretrained import load_model


def contents(file):
    reader = gguf.GGUFReader(file)
    metadata = {key: (entry.types, entry.contents()) for key, entry in reader.fields.items()}
    tensors = {tensor.name: (tensor.tensor_type.name, tensor.data.tobytes()) for tensor in reader.tensors}
    return metadata, tensors


@pytest.mark.parametrize(
    ("stored", "options", "kind", "tolerance"),
    [
        ("Q4_0", {}, "F16", 0.02),
        ("BF16", {"gguf_type": "q8_0"}, "Q8_0", 0.3),
        ("Q8_0", {"dtype": "float32"}, "F32", 1e-4),
        ("F32", {}, "F32", 1e-4),
    ],
)
def test_only_the_patched_tensors_change(tmp_path, monkeypatch, stored, options, kind, tolerance):
    monkeypatch.delenv(VARIABLE, raising=False)
    model = write_gguf(file := tmp_path / "sha256-0123", stored, ROPE)
    patch = patch_on(file, model)
    result = export(patch, "gguf", tmp_path / "out" / "fixed.gguf", **options)
    assert (result.verified, result.dtype) == (True, kind)
    (old_metadata, old), (new_metadata, new) = contents(file), contents(result.path)
    changed = {name: new[name][0] for name in new if new[name] != old[name]}
    assert list(new) == list(old)
    assert changed == {f"blk.{n}.{part}.weight": kind for n in (0, 1) for part in ("attn_output", "ffn_down")}
    differing = {key for key in old_metadata | new_metadata if old_metadata.get(key) != new_metadata.get(key)}
    assert differing == {"GGUF.kv_count", "general.name", "rasteer.patches"}
    expected = logits_of(merged(load_model(str(file), device="cpu"), patch), TOKENS)
    assert torch.allclose(
        logits_of(load_model(str(result.path), device="cpu"), TOKENS), expected, atol=tolerance
    )
    assert 'FROM "./fixed.gguf"' in (tmp_path / "out/Modelfile").read_text().splitlines()


def test_it_can_be_replaced_but_not_patched_twice(tmp_path):
    patch = patch_on(file := tmp_path / "model.gguf", write_gguf(file))
    for _ in range(2):
        fixed = export(patch, "gguf", tmp_path / "fixed.gguf", verify=False, force=True).path
    with pytest.raises(InputError, match="already"):
        export(patch, "gguf", tmp_path / "twice.gguf", model=fixed)
    with pytest.raises(InputError, match="overlaps the source"):
        export(patch, "gguf", file, force=True)
    with pytest.raises(InputError, match="would round the patch away"):
        export(patch, "gguf", tmp_path / "small.gguf", gguf_type="Q4_K_M")


def test_a_wrong_file_is_not_kept(tmp_path, monkeypatch):
    patch = patch_on(file := tmp_path / "model.gguf", write_gguf(file))
    monkeypatch.setattr(gguf_merged, "narrowed", lambda tensor, dtype, name: 0.8 * tensor)
    with pytest.raises(RasteerError, match="failed verification"):
        export(patch, "gguf", tmp_path / "fixed.gguf")
    assert list(tmp_path.iterdir()) == [file]


def test_llama_cpp_runs_it_with_the_file_s_own_alignment_and_no_converter(tools, tmp_path):
    model = write_gguf(file := tmp_path / "model.gguf", "F16", alignment=4096)
    patch = patch_on(file, model)
    result = export(patch, "gguf", tmp_path / "fixed.gguf", llama_cpp=tools.program("llama-debug"))
    assert (result.verified, "llama.cpp runs it too" in result.verification) == (True, True)
    tokens, served = tools.logits(result.path, "the old lighthouse keeper", tmp_path)
    assert np.allclose(served, logits_of(merged(model, patch), tokens)[-1], atol=0.03)


def test_a_converted_file_is_verified_before_it_is_quantised(tools, tmp_path, monkeypatch):
    model = write_gguf(file := tmp_path / "model.gguf", "F32")
    model.save_pretrained(base := tmp_path / "base")
    patch = patch_on(file, model)
    plain = export(patch, "gguf", tmp_path / "plain.gguf", verify=False).path
    monkeypatch.setattr(LlamaCpp, "convert", lambda self, folder, target, *_: shutil.copyfile(plain, target))
    result = export(patch, "gguf", tmp_path / "small.gguf", model=base, gguf_type="q8_0")
    assert (result.verified, result.size < plain.stat().st_size) == (True, True)
    assert result.verification.startswith("as F32, run by llama.cpp")
    assert "The Q8_0 file made from that runs too" in result.verification
