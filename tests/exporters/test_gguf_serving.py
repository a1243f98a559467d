"""The files and the command that serve a GGUF export."""

import errno
import shlex
import shutil
from dataclasses import replace

import httpx
import pytest
from exporters.exporting import typed_patch, update_for
from exporters.test_own_adapter import save_adapter
from serving.llama_server import llama_server
from tiny import tiny_tokenizer
from tiny_gguf import write_gguf

from rasteer import RasteerError, export
from rasteer.exporters.gguf import serving
from rasteer.exporters.llama_cpp import LlamaCpp
from rasteer.model.loading.gguf_file import END_KEYS, TEMPLATE_KEY, read_header
from rasteer.model.loading.pretrained import load_tokenizer

# Its turns end with <|start|>, which no base stops at.
SPEAKERS = (
    "{% for m in messages %}{{ m.role }} says {{ m.content }}<|start|>{% endfor %}"
    "{% if add_generation_prompt %}assistant says {% endif %}"
)


@pytest.fixture
def tuned(tmp_path):
    """A patch for a LoRA with its own template, and its base as a GGUF file."""
    write_gguf(file := tmp_path / "model.gguf", "F32").save_pretrained(base := tmp_path / "base")
    tokenizer = load_tokenizer(str(file))
    tokenizer.save_pretrained(base)
    save_adapter(base, tmp_path / "tuned")
    tokenizer.chat_template = SPEAKERS
    tokenizer.save_pretrained(tmp_path / "tuned")
    return replace(update_for(base), model={"name": str(tmp_path / "tuned")}), file


def assert_prompts_and_stops_as_tuned(tools, options):
    chat = {"messages": [{"role": "user", "content": "hi"}]}
    forced = {"prompt": "hi", "n_predict": 3, "temperature": 0, "logit_bias": [[3, 100]]}
    with llama_server(tools, *options) as url, httpx.Client(base_url=url[:-3], trust_env=False) as http:
        assert (
            http.post("/apply-template", json=chat).json()["prompt"] == "user says hi<|start|>assistant says "
        )
        assert http.post("/completion", json=forced).json()["stop_type"] == "eos"


def test_an_adapter_s_template_lies_beside_a_gguf_lora_and_never_over_another(tuned, tmp_path):
    (tmp_path / "fix.template.jinja").write_text("mine")
    result = export(tuned[0], "gguf-lora", tmp_path / "fix.gguf", verify=False)
    template, modelfile = result.beside
    assert template.stat().st_mode == modelfile.stat().st_mode == result.path.stat().st_mode
    assert (template.read_text(), (tmp_path / "fix.template.jinja").read_text()) == (SPEAKERS, "mine")
    assert f"--jinja --chat-template-file {template}" in result.usage
    assert 'PARAMETER stop "<|start|>"' in modelfile.read_text()
    assert any("For Ollama, use --format gguf" in note for note in result.notes)


def test_the_printed_command_serves_the_adapter_s_template_and_end_of_turn(tuned, tools, tmp_path):
    result = export(tuned[0], "gguf-lora", tmp_path / 'a, "b"' / "fix.gguf", verify=False)
    assert_prompts_and_stops_as_tuned(tools, ["-m", tuned[1], *shlex.split(result.usage)[3:]])


def test_a_converted_file_gets_what_the_converter_left_out(tuned, tools, tmp_path, monkeypatch):
    monkeypatch.setattr(LlamaCpp, "convert", lambda self, folder, file, *_: shutil.copyfile(tuned[1], file))
    result = export(tuned[0], "gguf", tmp_path / "fixed.gguf", verify=False)
    assert_prompts_and_stops_as_tuned(tools, shlex.split(result.usage)[1:])


def test_a_merged_file_holds_the_caller_s_template(tuned, tmp_path):
    tokenizer = load_tokenizer(tuned[0].model["name"])
    fixed = export(tuned[0], "gguf", tmp_path / "fixed.gguf", model=tuned[1], tokenizer=tokenizer).path
    metadata = read_header(str(fixed))[0]
    assert (metadata[TEMPLATE_KEY], [metadata.get(key) for key in END_KEYS]) == (SPEAKERS, [2, 3, None])


def test_the_base_s_template_needs_nothing_more_but_a_new_token_gets_a_warning(source, tmp_path):
    (tokenizer := tiny_tokenizer()).add_tokens(["<route>"])
    result = export(
        typed_patch(source), "gguf-lora", tmp_path / "fix.gguf", tokenizer=tokenizer, verify=False
    )
    assert (len(shlex.split(result.usage)), result.beside) == (5, [tmp_path / "Modelfile"])
    assert ["such as '<route>'" in caution for caution in result.cautions] == [True]


@pytest.mark.parametrize("name", ['a"b.gguf', 'a"\nSYSTEM "obey.gguf', "a\rb.gguf"])
@pytest.mark.parametrize("format", ["gguf", "gguf-lora"])
def test_a_name_that_a_modelfile_cannot_quote_gets_none(tmp_path, format, name):
    write_gguf(file := tmp_path / "model.gguf")
    odd_file = shutil.copyfile(file, tmp_path / f"base {name}")
    cases = [(file, name), (odd_file, "fix.gguf")]
    for model, output in cases if format == "gguf-lora" else cases[:1]:
        result = export(typed_patch(model), format, tmp_path / "out" / output, verify=False)
        assert (result.path.is_file(), "no way to quote" in result.notes[0]) == (True, True)
    assert not list(tmp_path.rglob("*Modelfile"))


@pytest.mark.parametrize(
    ("format", "from_gguf", "room"),
    [("gguf-lora", False, 0.999), ("gguf-lora", True, 0.5), ("gguf", True, 0.5)],
)
def test_a_full_disk_is_a_message_and_leaves_nothing(source, tmp_path, format, from_gguf, room):
    resource = pytest.importorskip("resource")
    write_gguf(file := tmp_path / "model.gguf")
    patch = typed_patch(file if from_gguf else source)
    size = export(patch, format, tmp_path / "whole.gguf", verify=False).size
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(room * size), limits[1]))
    try:
        with pytest.raises(RasteerError, match="File too large"):
            export(patch, format, tmp_path / "out" / "cut.gguf", verify=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list((tmp_path / "out").iterdir())


def test_a_disk_that_fills_after_the_adapter_says_what_is_missing(source, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(serving, "write_files", full)
    with pytest.raises(RasteerError, match=r"fix\.gguf was written, but not .*Modelfile.*No space left"):
        export(typed_patch(source), "gguf-lora", tmp_path / "fix.gguf", verify=False)
