import os

import pytest
from tiny import save_tiny

from rasteer.exporters import reload, verifying
from rasteer.exporters.llama_cpp import VARIABLE, find_llama_cpp


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A tiny Llama with biases, in several shards. Tests must leave it unchanged."""
    return save_tiny(tmp_path_factory.mktemp("source"), "llama", max_shard_size="30KB")


@pytest.fixture
def tools():
    # Whoever names an installation wants these tests to run, so a broken one fails them.
    if os.environ.get(VARIABLE):
        return find_llama_cpp()
    pytest.skip(f"needs llama.cpp: run .ci/install-llama-cpp DIR, and set {VARIABLE}=DIR")


@pytest.fixture
def same_process(monkeypatch):
    """Saves the seconds that a fresh process takes to start."""

    def logits_here(plan, model, tokens):
        return reload.logits_of(reload.load(**model), tokens)

    monkeypatch.setattr(verifying, "_logits_elsewhere", logits_here)
