import pytest
import torch
from plain import logits_of, state_of
from tiny import tiny_model

from rasteer.model.execution import kernels, products
from rasteer.model.execution.kernels import fast_cpu_kernels

TOKENS = range(3, 30)


def replaced(model):
    return [module for module in model.modules() if "forward" in vars(module)]


@pytest.mark.parametrize("family", ["gpt2", "gptj", "phi"])
def test_the_faster_kernels_give_the_models_own_logits(family):
    model = tiny_model(family)
    plain = logits_of(model, TOKENS)
    with fast_cpu_kernels(model):
        assert len(replaced(model)) == 2
        assert torch.allclose(logits_of(model, TOKENS), plain, atol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_bf16_products_keep_the_models_own_rounding_and_are_left_to_a_cpu_that_has_them(family, monkeypatch):
    model = tiny_model(family).to(torch.bfloat16)
    plain = logits_of(model, TOKENS).float()
    monkeypatch.setattr(kernels, "_has_bf16", lambda: True)
    with fast_cpu_kernels(model):
        assert not replaced(model)
    monkeypatch.setattr(kernels, "_has_bf16", lambda: False)
    with fast_cpu_kernels(model):
        assert replaced(model)
        assert (logits_of(model, TOKENS) - plain).norm() < 0.02 * plain.norm()


def test_the_fp32_product_has_the_gradient_of_a_plain_one(monkeypatch):
    monkeypatch.setattr(products, "_CPU_SLICE", 1)
    rng = torch.Generator().manual_seed(0)
    inputs, weight = (
        torch.randn(2, 3, 8, generator=rng).requires_grad_(),
        torch.randn(600, 8, generator=rng).bfloat16(),
    )
    sides = products.fp32_product(inputs, weight), inputs @ weight.float().T
    torch.testing.assert_close(
        *((side, *torch.autograd.grad(side.sin().sum(), inputs)) for side in sides), atol=1e-4, rtol=1e-4
    )


def test_a_users_own_forward_stays_and_an_error_leaves_nothing_behind():
    model = tiny_model("gpt2")
    model.transformer.h[0].mlp.act.forward = torch.relu
    before, plain = state_of(model), logits_of(model, TOKENS)
    with fast_cpu_kernels(model):
        assert torch.allclose(logits_of(model, TOKENS), plain, atol=1e-4)
    with pytest.raises(KeyboardInterrupt), fast_cpu_kernels(model):
        raise KeyboardInterrupt
    assert state_of(model) == before
