import os

import numpy as np
import pytest
import torch

from rasteer.baselines import ledger as ledger_module
from rasteer.baselines.ledger import Ledger
from rasteer.storage import cached_json


@pytest.fixture
def spend(monkeypatch, tmp_path):
    """Work that moves a pretend clock."""
    clock = np.zeros(2)
    monkeypatch.setattr(ledger_module, "_now", clock.copy)
    monkeypatch.setenv("RASTEER_CACHE", str(tmp_path))

    def work(seconds):
        clock[:] += seconds, seconds / 2
        return seconds

    return work


def test_a_shared_stage_runs_once_and_is_charged_once_to_each_row(spend):
    ledger, built = Ledger("model"), []

    def shared():
        return ledger.stage("guard text", "a", lambda: built.append(spend(10)))

    _, first = ledger.billed("making", 1, lambda: (shared(), shared(), spend(1)))
    _, second = ledger.billed("making", 2, lambda: (shared(), spend(2)))
    _, alone = ledger.billed("making", 3, lambda: spend(4))
    assert built == [10]
    assert (first["seconds"], second["seconds"], alone["seconds"]) == (11, 12, 4)
    assert second["parts"] == {
        "guard text": {"seconds": 10, "cpu_seconds": 5},
        "making": {"seconds": 2, "cpu_seconds": 1},
    }


def test_a_later_run_is_charged_for_the_stages_inside_a_cached_one(spend):
    def row(ledger, name):
        def training():
            return ledger.stage("guard text", "a", lambda: spend(10)) + spend(5) * torch.ones(2)

        return ledger.billed("making", name, lambda: ledger.stage("making", "training", training))

    row(Ledger("model"), "first")
    value, time = row(Ledger("model"), "second")
    assert value.tolist() == [15, 15]
    assert time["seconds"] == 15 == ledger_module._now()[0]


def test_what_another_command_cached_flatters_no_row(spend):
    def fisher():
        return cached_json("harm", "key", lambda: spend(30))

    fisher()
    assert Ledger("model").billed("making", "fit", fisher)[1]["seconds"] == 30


@pytest.mark.parametrize("is_set", [True, False])
def test_a_failure_leaves_the_cache_setting_as_it_was(monkeypatch, tmp_path, is_set):
    if not is_set:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        monkeypatch.delenv("RASTEER_CACHE")
    before = os.environ.get("RASTEER_CACHE")
    with pytest.raises(ZeroDivisionError):
        Ledger("model").stage("making", "broken", lambda: 1 / 0)
    assert os.environ.get("RASTEER_CACHE") == before
