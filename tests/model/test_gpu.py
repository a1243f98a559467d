"""What rasteer does on a GPU, tested without one: on a posing device, and with torch.cuda mocked."""

import logging
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from plain import patch_of, running
from tiny import counted, save_tiny, tiny_model
from tiny_gguf import write_gguf

import rasteer
from rasteer.model.anatomy.shape import Shape
from rasteer.model.execution import memory
from rasteer.model.execution.batching import Span
from rasteer.model.execution.generation import generate_tokens
from rasteer.model.execution.passes import Passes
from rasteer.model.loading import pretrained

GB = 10**9


class Intercepted(BaseException):
    pass


def mock_gpus(monkeypatch, *free):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(free))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (free[gpu], max(free)))


def loading_options(monkeypatch, load):
    """The keywords with which `load` asks transformers for its first model."""

    def intercept(*args, **options):
        raise Intercepted(options)

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", intercept)
    with pytest.raises(Intercepted) as caught:
        load()
    return caught.value.args[0]


def test_commands_run_on_a_second_kind_of_device():
    file = Path(__file__).parents[1] / "on_second_device.py"
    command = [sys.executable, "-m", "pytest", "-n", "0", "-q", "--tb=short", file]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("free", "options", "device_map"),
    [
        ((80, 80), {}, {"": 0}),
        ((10, 40, 30), {}, {"": 1}),
        ((16, 16), {}, "auto"),
        ((16, 16), {"quantize": "4bit"}, {"": 0}),
        ((24, 24), {}, {"": 0}),
        ((24, 24), {"dtype": "float32"}, "auto"),
        ((8,), {}, "auto"),
    ],
    ids=str,
)
def test_a_model_that_fits_one_gpu_gets_the_emptiest(tmp_path, monkeypatch, free, options, device_map):
    transformers.LlamaConfig(dtype="bfloat16").save_pretrained(tmp_path)  # 6.7 billion weights.
    monkeypatch.setattr(pretrained, "_quantization", lambda *_: None)
    mock_gpus(monkeypatch, *(GB * size for size in free))
    asked = loading_options(monkeypatch, lambda: pretrained.load_model(str(tmp_path), **options))
    assert (asked["device_map"], asked["use_kernels"]) == (device_map, False)


@pytest.mark.parametrize(("given", "used"), [(None, torch.float32), ("bfloat16", torch.bfloat16)], ids=str)
def test_a_gguf_file_is_unpacked_to_fp32_on_a_gpu_too(tmp_path, monkeypatch, given, used):
    write_gguf(file := tmp_path / "sha256-0123", "Q4_0")
    mock_gpus(monkeypatch, GB)
    assert (
        loading_options(monkeypatch, lambda: pretrained.load_model(str(file), dtype=given))["dtype"] == used
    )


def test_the_automatic_device_is_mps_where_there_is_no_other_gpu(tmp_path, monkeypatch):
    folder = str(save_tiny(tmp_path))
    mock_gpus(monkeypatch)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert loading_options(monkeypatch, lambda: pretrained.load_model(folder))["device_map"] == {"": "mps"}


@pytest.mark.parametrize(("free", "device"), [((1000, GB), "cuda:1"), ((1000,), "cpu"), ((), "cpu")])
def test_an_export_is_verified_on_a_gpu_that_has_room(tmp_path, monkeypatch, free, device):
    folder = save_tiny(tmp_path / "model", "llama")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (free[gpu], GB))
    asked = loading_options(
        monkeypatch, lambda: rasteer.export(patch_of(L0H0=2.0), "ia3", tmp_path / "out", model=folder)
    )
    assert (asked["device_map"], asked["use_kernels"]) == ({"": device}, False)


def test_a_loaded_model_loses_its_hub_kernels_only_while_rasteer_runs():
    model, calls = tiny_model("llama"), []
    own = {
        "use_kernels": True,
        "kernels_mode": "inference",
        "reset_kernels": lambda self: calls.append("off"),
        "set_use_kernels": lambda self, use, mode: calls.append((use, mode)),
    }
    model.__class__ = type("Kernelized", (type(model),), own | {"__module__": type(model).__module__})
    with running(model):
        assert calls == ["off"]
    assert calls == ["off", (True, "inference")]


def test_cudnn_attention_is_off_only_while_rasteer_runs():
    with running():
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_an_8b_model_on_80_gb_decodes_hundreds_of_replies_within_half_the_free_memory():
    anatomy = SimpleNamespace(shape=Shape(4096, (32,) * 32, (14336,) * 32), dtype=torch.bfloat16)
    token_bytes, free = 32 * 2 * 1024 * 2, 64 * GB
    cached = memory.gpu_inference_tokens(anatomy, token_bytes, free) * memory.cached_tokens(token_bytes)
    assert 500 * 256 < cached < free / 2 / token_bytes


def test_only_passes_with_gradients_keep_to_the_training_batch(monkeypatch):
    monkeypatch.setattr("rasteer.model.execution.runner.gpu_batch_tokens", lambda *_: 32)
    prompts = [tuple(range(start, start + 8)) for start in range(3, 259)]

    def largest_pass(run):
        with counted(runner) as sizes:
            run()
        return max(sizes)

    def mapped(**options):
        return runner.map(prompts, lambda row: [Span(row, 7)], work, "", **options)

    def work(rows, batch):
        return runner.hidden(batch)

    with running(tiny_model("llama")) as runner:
        runner.size_batches_for_gpu(64 * GB)
        assert largest_pass(lambda: mapped(needs_gradients=True)) == 32
        assert largest_pass(mapped) >= 8 * 256
        assert largest_pass(lambda: generate_tokens(runner, prompts, 2)) >= 8 * 256


def test_bf16_rounding_that_depends_on_the_batch_s_shape_drops_no_shortcut():
    def round_otherwise(module, args, output):
        generator = torch.Generator().manual_seed(hash(output.shape) % 1000)
        steps = torch.randint(-1, 2, output.shape, generator=generator)
        return (output.view(torch.int16) + steps.to(torch.int16)).view(torch.bfloat16)

    model = tiny_model("llama", num_hidden_layers=16, hidden_size=64).bfloat16()
    model.model.layers[0].input_layernorm.register_forward_hook(round_otherwise)
    with running(model) as runner:
        assert runner.widest and runner.caches_prefix and runner.attends_after_prefix


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_shortcut_that_changes_the_model_is_dropped_aloud(monkeypatch, caplog, dtype):
    def along_the_line(self, tokens, positions, *rest):
        return masked(self, tokens, torch.arange(tokens.shape[1]).expand_as(tokens), *rest)

    masked = Passes.masked
    monkeypatch.setattr(Passes, "masked", along_the_line)
    with caplog.at_level(logging.INFO, "rasteer"), running(tiny_model("llama").to(dtype)) as runner:
        assert not runner.widest
    assert "runs without prefix trees" in caplog.text
