import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from plain import folded, logits_of, low_rank_patch, merged, patch_of, running
from tiny import FAMILIES, tiny_model

from rasteer import InputError, Patch
from rasteer.patches.change import Change
from rasteer.patches.patch import FOLDED_KEY, new_patch

TYPED = {"format": 1, "model": {"name": "tiny"}, "heads": {"L1H2": 2}}


def gains(letter):
    names = st.builds(lambda a, b: f"L{a}{letter}{b}", st.integers(0, 200), st.integers(0, 10**5))
    return st.dictionaries(names, st.floats(-100, 100), max_size=8)


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "shape", "L0H0"]), inner)
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, database=None)
@given(gains("H"), gains("N"), st.text(min_size=1), st.text())
def test_a_saved_patch_opens_whole(tmp_path_factory, heads, neurons, name, note):
    path = tmp_path_factory.getbasetemp() / "round-trip.json"
    patch = Patch({"name": name}, heads, neurons, {"a field from a later release": note})
    patch.save(path)
    assert Patch.load(path) == patch


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.sampled_from(["format", "model", "heads", "neurons", "bos"]), values)
def test_any_value_in_any_field_is_read_or_refused_clearly(field, value):
    try:
        patch = Patch.from_dict(TYPED | {field: value}, "mine.json")
    except InputError as error:
        assert "mine.json" in str(error)
    else:
        assert all(isinstance(gain, float) for gain in patch.gains.values())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_patch_typed_by_hand_opens(tmp_path, encoding):
    (tmp_path / "patch.json").write_text(json.dumps(TYPED, indent=2), encoding=encoding, newline="\r\n")
    assert Patch.load(tmp_path).gains == {"L1H2": 2.0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(TYPED | {"format": 3}), "format 3"),
        (json.dumps(TYPED | {"heads": {"L1N2": 2}}), "L1N2"),
        (json.dumps(TYPED | {"heads": {"L1H2": "2"}}), "must be a number"),
        (json.dumps(TYPED | {"heads": {"L1H2": float("nan")}}), "must be a number"),
        (json.dumps(TYPED | {"nuerons": {"L0N1": 2}}), "spelt"),
        (json.dumps(TYPED).replace('"L1H2": 2', '"L1H2": 2, "L1H2": 3'), "more than once"),
        (json.dumps(TYPED)[:-1], "not valid JSON"),
        ("[" * 10**5, "not valid JSON"),
    ],
    ids=range(8),
)
def test_a_bad_patch_is_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(InputError, match=rf"p\.json.*{message}"):
        Patch.load(tmp_path / "p.json")


def test_a_patch_for_another_shape_is_refused():
    with running() as runner:
        patch = new_patch(runner, Change({"L0H0": 2.0}), {})
    with pytest.raises(InputError, match="shape"), patch.applied(tiny_model(num_hidden_layers=3)):
        pass
    for name in ("L2H0", "L0H4", "L0N48"):
        with pytest.raises(InputError, match=name), patch_of(**{name: 2.0}).applied(tiny_model()):
            pass


def test_a_model_that_holds_the_patch_is_refused():
    model, patch = tiny_model(), patch_of(L0H0=2.0)
    setattr(model.config, FOLDED_KEY, [patch.id])
    with pytest.raises(InputError, match="already holds"), patch.applied(model):
        pass


def test_a_patchs_id_never_changes():
    """Exported checkpoints hold it."""
    assert patch_of(L1H2=2, L0N3=0.5, L0N4=1).id == "32d722e520bb38274880ef29"


@pytest.mark.parametrize("family", FAMILIES)
def test_an_update_acts_as_its_merged_weights(family):
    model, tokens = tiny_model(family), range(5, 25)
    patch = low_rank_patch(model, L1H1=1.7)
    with patch.applied(model):
        steered = logits_of(model, tokens)
    assert torch.allclose(steered, logits_of(merged(model, patch), tokens), atol=1e-4)
    assert not torch.allclose(steered, logits_of(folded(model, patch.gains), tokens), atol=1e-2)


def test_an_update_is_format_2_with_its_tensors_beside_it(tmp_path):
    patch = low_rank_patch(tiny_model(), L0N3=2.0)
    patch.save(tmp_path / "mine.json")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["mine.json", "mine.safetensors"]
    assert json.loads((tmp_path / "mine.json").read_text())["format"] == 2
    assert Patch.load(tmp_path / "mine.json") == patch
    assert patch.id != patch_of(L0N3=2.0).id


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.unlink(), "needs its tensors"),
        (lambda file: file.write_bytes(file.read_bytes()[:-20]), "damaged"),
        (
            lambda file: file.write_bytes(low_rank_patch(tiny_model(), seed=1).update.to_bytes()),
            "another patch",
        ),
    ],
)
def test_a_missing_or_foreign_tensor_file_is_refused(tmp_path, damage, cause):
    low_rank_patch(tiny_model()).save(tmp_path / "patch.json")
    damage(tmp_path / "patch.safetensors")
    with pytest.raises(InputError, match=cause):
        Patch.load(tmp_path)


def test_saving_replaces_only_a_patchs_own_tensors(tmp_path):
    patch = low_rank_patch(tiny_model())
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    with pytest.raises(InputError, match="would replace"):
        patch.save(tmp_path / "model.json")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"weights"]
    low_rank_patch(tiny_model(), seed=1).save(tmp_path / "fix.json")
    patch.save(tmp_path / "fix.json")
    assert Patch.load(tmp_path / "fix.json") == patch


def test_an_update_for_another_shape_is_refused():
    patch = low_rank_patch(tiny_model(n_inner=40))
    with pytest.raises(InputError, match=r"no L0\.mlp with 40 inputs"), patch.applied(tiny_model()):
        pass
