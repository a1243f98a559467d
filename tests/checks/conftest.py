import pytest
from tiny import tiny_model, tiny_tokenizer

from rasteer import Patch


@pytest.fixture
def model():
    return tiny_model("llama"), tiny_tokenizer()


@pytest.fixture
def patch():
    """It names no real model, so a test that forgets `model=`, or reaches the loading, fails."""
    return Patch({"name": "./never-loaded"}, {"L0H1": 3.0, "L1H2": 0.0}, {"L1N5": 4.0})
