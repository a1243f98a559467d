"""Files that a release saved must open, whole, in every later one. Never regenerate these samples."""

import json
import shutil
from pathlib import Path

import pytest
from deployed import traffic
from tiny import tiny_model, tiny_tokenizer

import rasteer
from rasteer.commands.review.judging import Judging

SAMPLES = Path(__file__).parent / "samples"
FOLDERS = sorted(path.parent for path in SAMPLES.glob("format-*/*/results.json"))


def assert_holds(opened, stored):
    """Later releases may add fields, but lose none."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"format", "folder"}:
            assert_holds(opened[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(opened, stored, strict=True):
            assert_holds(*pair)
    else:
        assert opened == (pytest.approx(stored) if isinstance(stored, float) else stored)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: f"{folder.parent.name}-{folder.name}")
def test_a_saved_result_opens_whole_and_saves_again(folder, tmp_path):
    stored = json.loads((folder / "results.json").read_text())
    rasteer.load(folder).save(tmp_path)
    assert_holds(rasteer.load(tmp_path).to_dict(), stored)


def test_a_stored_null_is_nan_and_a_wrong_type_is_named(tmp_path):
    file = shutil.copytree(SAMPLES / "format-2/repair", tmp_path / "mine") / "results.json"
    stored = json.loads(file.read_text())
    stored["verdict"]["p_value"] = None
    file.write_text(json.dumps(stored | {"a later field": 1}))
    assert_holds(rasteer.load(file).to_dict(), stored)
    stored["verdict"]["rows"] = "many"
    file.write_text(json.dumps(stored))
    with pytest.raises(rasteer.InputError, match=r"damaged: verdict\.rows"):
        rasteer.load(file)


@pytest.mark.parametrize(
    "path", sorted(SAMPLES.glob("format-*/*/patch.json")), ids=lambda path: "-".join(path.parts[-3:-1])
)
def test_a_saved_patch_opens_whole(path):
    assert rasteer.Patch.load(path).to_dict() == json.loads(path.read_text())


def test_a_saved_update_and_its_regression_suite_still_hold():
    model = tiny_model("llama"), tiny_tokenizer()
    (suite,) = rasteer.check(
        SAMPLES / "format-2/repair", model=model, text=["It is red or blue."]
    ).regressions
    assert (suite["rows"] > 10, suite["before"], suite["after"]) == (True, 0, 1)


def test_a_saved_suite_with_a_rule_and_its_review_rows_open():
    result = rasteer.load(SAMPLES / "format-2/rule")
    (suite,) = result.suites
    assert (suite.rule, suite.max_new_tokens, suite.can_run) == (("equals:blue",), 8, True)
    assert len(suite.rows()) == len(suite.records) > 10
    assert json.loads(result.review.splitlines()[0])["before"] == "red"


def test_a_saved_repair_beside_traffic_keeps_its_suite_its_review_rows_and_its_guarded_prompts(tmp_path):
    folder, model = SAMPLES / "format-2/traffic", (tiny_model("llama", hidden_size=48), tiny_tokenizer())
    saved = rasteer.load(folder).save(tmp_path).folder
    assert (saved / "review.jsonl").read_text() == (folder / "review.jsonl").read_text()
    reviewed = rasteer.evaluate(model, saved / "review.jsonl", patch=saved, split="all")
    assert reviewed.rows == 50
    checked = rasteer.check(saved, model=model, traffic=traffic()[:60], text=["It is red or blue."])
    assert [suite["rows"] for suite in checked.regressions] == [6]
    # The patch was trained on the other 38.
    assert checked.traffic["rows"] == 22


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: (folder / "scores.safetensors").unlink(),
        lambda folder: (folder / "scores.safetensors").write_bytes(b"short"),
        lambda folder: (folder / "patch.json").unlink(),
        lambda folder: (folder / "results.json").write_text('{"format": 1, "kind": "repair"}'),
        lambda folder: (folder / "results.json").write_text('{"format": 99, "kind": "repair"}'),
    ],
)
def test_a_damaged_result_is_refused_by_name(tmp_path, damage):
    folder = shutil.copytree(SAMPLES / "format-1/repair", tmp_path / "mine")
    damage(folder)
    with pytest.raises(rasteer.InputError, match="mine"):
        rasteer.load(folder)


def test_a_saved_review_goes_on_from_its_judgements(tmp_path):
    judging = Judging(shutil.copytree(SAMPLES / "format-2/judged", tmp_path / "mine"))
    standing = judging.result.standing
    assert (standing["judged"], standing["changed"], judging.result.ship) == (4, 10, "review")
    assert judging.next().prompt.messages[0]["role"] == "user"
