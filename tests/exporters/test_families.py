"""Every family, in every transformers format, reloaded by a process that never imports rasteer."""

import pytest
from exporters.exporting import assert_holds_patch, load, logits, logits_in_fresh_process, typed_patch
from tiny import FAMILIES, save_tiny, tiny_model

from rasteer.commands.export import export
from rasteer.exporters import reload

FORMATS = ("checkpoint", "ia3", "lora")


def patch_for(family, source):
    return (
        typed_patch(source, heads={"L0H0": 0.3, "L1H1": 2.0}) if family == "mixtral" else typed_patch(source)
    )


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    jobs = {}
    for family in FAMILIES:
        source = save_tiny(root / family, family, max_shard_size="40KB")
        for format in FORMATS:
            output = export(patch_for(family, source), format, root / f"{family}-{format}", verify=False).path
            jobs[f"{family}-{format}"] = (output, None) if format == "checkpoint" else (source, output)
    return root, logits_in_fresh_process(jobs, root)


@pytest.mark.parametrize("family", FAMILIES)
def test_exports_give_the_patched_logits(exported, family):
    root, reloaded = exported
    model = load(root / family)
    base, patched = logits(model), logits(model, patch_for(family, root / family))
    for format in FORMATS:
        assert_holds_patch(reloaded[f"{family}-{format}"], patched, base)


@pytest.mark.parametrize("family", FAMILIES)
def test_verification_computes_in_float32_whatever_the_weights(family):
    tokens = list(range(5, 25))
    model = tiny_model(family).bfloat16()
    narrow = reload.logits_of(model, tokens)
    assert narrow == pytest.approx(reload.logits_of(model.float(), tokens), abs=1e-4)
