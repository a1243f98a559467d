import pytest
import torch
from plain import logits_of, state_of
from tiny import tiny_model

from rasteer.model import kernels
from rasteer.model.kernels import fast_cpu_kernels

TOKENS = range(3, 30)


def replaced(model):
    return [module for module in model.modules() if "forward" in vars(module)]


@pytest.mark.parametrize(("family", "modules"), [("gpt2", 3), ("gptj", 3), ("phi", 3), ("llama", 1)])
def test_the_faster_kernels_give_the_models_own_logits(family, modules, monkeypatch):
    monkeypatch.setattr(kernels, "_TOKENS_AT_ONCE", 100)
    model = tiny_model(family)
    plain = logits_of(model, TOKENS)
    with fast_cpu_kernels(model):
        assert len(replaced(model)) == modules
        assert torch.allclose(logits_of(model, TOKENS), plain, atol=1e-4)


def test_sixteen_bits_keep_the_models_own_rounding():
    model = tiny_model("gpt2").to(torch.bfloat16)
    with fast_cpu_kernels(model):
        assert not replaced(model)


def test_a_users_own_forward_stays_and_an_error_leaves_nothing_behind():
    model = tiny_model("gpt2")
    model.transformer.h[0].mlp.act.forward = torch.relu
    before, plain = state_of(model), logits_of(model, TOKENS)
    with fast_cpu_kernels(model):
        assert torch.allclose(logits_of(model, TOKENS), plain, atol=1e-4)
    with pytest.raises(KeyboardInterrupt), fast_cpu_kernels(model):
        raise KeyboardInterrupt
    assert state_of(model) == before
