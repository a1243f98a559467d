"""An export replaces only what an earlier export wrote."""

from pathlib import Path

import pytest
from exporters.exporting import files_in, read_json, typed_patch

from rasteer import InputError, RasteerError, export
from rasteer.exporters import checkpoint
from rasteer.exporters.destination import MANIFEST, scratch_beside


def write(source, format, output, force=True, **gains):
    return export(typed_patch(source, **gains), format, output, verify=False, force=force)


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(
    ("format", "output"), [("lora", "models"), ("lora", "models/a.gguf"), ("gguf-lora", "models/a.gguf")]
)
def test_what_no_export_wrote_is_refused_without_a_word_of_force(source, tmp_path, format, output, force):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/a.gguf").write_text("GGUF of mine")
    with pytest.raises(InputError, match="never replaced") as refusal:
        write(source, format, tmp_path / output, force)
    assert "--force" not in str(refusal.value)
    assert files_in(tmp_path) == {"models/a.gguf": b"GGUF of mine"}


def test_force_replaces_the_earlier_export_and_keeps_the_user_s_files(source, tmp_path):
    (output := tmp_path / "out").mkdir()
    write(source, "ia3", output, force=False, heads={"L0H0": 2.0})
    (output / "notes").mkdir()
    for name in ("notes/mine.txt", "README.md", "tokenizer.json"):
        (output / name).write_text("mine")
    with pytest.raises(InputError, match="--force"):
        write(source, "checkpoint", output, force=False)
    result = write(source, "checkpoint", output)
    mine = dict.fromkeys(("notes/mine.txt", "README.md.kept-1", "tokenizer.json.kept-1"), b"mine")
    assert files_in(output) == files_in(write(source, "checkpoint", tmp_path / "fresh").path) | mine
    assert len(result.notes) == 2
    assert not mine.keys() & read_json(output / MANIFEST)["sha256"].keys()


def test_a_patch_s_file_does_not_make_a_user_s_model_an_export(source, tmp_path):
    output = write(source, "checkpoint", tmp_path / "out").path
    (output / MANIFEST).unlink()
    (output / "model.safetensors").write_text("my weights")
    before = files_in(tmp_path)
    with pytest.raises(InputError, match="never replaced"):
        write(source, "checkpoint", output)
    assert files_in(tmp_path) == before


def test_a_failure_among_the_moves_puts_every_file_back(source, tmp_path, monkeypatch):
    output = write(source, "ia3", tmp_path / "out").path
    (output / "README.md").write_text("mine")
    before, move = files_in(tmp_path), Path.replace

    def failing(path, target):
        if Path(target) == output / "tokenizer.json":
            raise OSError(5, "Input/output error")
        return move(path, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(RasteerError, match="nothing was written"):
        write(source, "checkpoint", output)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("force", [False, True])
def test_an_output_that_appears_during_the_run_is_kept(source, tmp_path, monkeypatch, force):
    def meanwhile(*arguments):
        (tmp_path / "out").mkdir()
        (tmp_path / "out/config.json").write_text("mine")

    monkeypatch.setattr(checkpoint, "save_stops", meanwhile)
    with pytest.raises(InputError, match="exists already"):
        write(source, "checkpoint", tmp_path / "out", force)
    assert files_in(tmp_path) == {"out/config.json": b"mine"}


def test_what_a_killed_export_left_is_cleared_but_not_a_running_one_s_files(source, tmp_path):
    with scratch_beside(tmp_path / "other") as running:
        for name in (".rasteer-0123abcd.partial", ".mine.partial"):
            (tmp_path / name).mkdir()
            (tmp_path / name / "weights").touch()
        (tmp_path / ".rasteer-0123abcd.lock").touch()
        write(source, "ia3", tmp_path / "out")
        assert running.is_dir()
    assert sorted(path.name for path in tmp_path.iterdir()) == [".mine.partial", "out"]
