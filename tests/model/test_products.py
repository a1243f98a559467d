import pytest
import torch
from plain import logits_of, running, state_of
from tiny import FAMILIES, tiny_model

from rasteer.model.execution import attention, kernels, products
from rasteer.model.execution.batching import Span, lay_out
from rasteer.model.execution.kernels import fast_cpu_kernels
from rasteer.model.execution.products import FrozenLinear, bf16_products

TOKENS = range(3, 30)
pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True)
def cpu_with_bf16(monkeypatch):
    monkeypatch.setattr(products, "prefers_onednn", lambda: True)
    monkeypatch.setattr(products, "has_bf16_instructions", lambda: True)
    monkeypatch.setattr(products, "_LEAST_WEIGHTS", 0)


def logits_and_gradient(model):
    inputs = torch.randn(2, 9, model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    logits = model(inputs_embeds=inputs.requires_grad_()).logits
    return logits.detach(), torch.autograd.grad(logits.logsumexp(-1).sum(), inputs)[0]


@pytest.mark.parametrize("family", ["gpt2", "llama", "phi"])
def test_products_are_exact_but_where_they_are_asked_to_round(family):
    model = tiny_model(family).requires_grad_(False)
    before, plain = state_of(model), logits_and_gradient(model)
    with fast_cpu_kernels(model):
        assert isinstance(model.get_output_embeddings().forward, FrozenLinear)
        with bf16_products(model):
            for rounded, exact in zip(logits_and_gradient(model), plain, strict=True):
                assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.05
        torch.testing.assert_close(logits_and_gradient(model), plain, atol=1e-4, rtol=1e-3)
    assert state_of(model) == before


def test_a_large_model_in_fp32_gets_no_second_copy_of_its_weights(monkeypatch):
    monkeypatch.setattr(kernels, "MOST_COPIED_WEIGHTS", 0)
    model = tiny_model("llama").requires_grad_(False)
    plain = logits_and_gradient(model)
    with fast_cpu_kernels(model), bf16_products(model) as uses_bf16:
        assert not uses_bf16
        torch.testing.assert_close(logits_and_gradient(model), plain, atol=1e-4, rtol=1e-3)


def test_a_weight_that_is_trained_still_gets_its_gradient():
    model = tiny_model("llama")
    weight, tokens = model.model.layers[0].mlp.down_proj.weight, torch.tensor([TOKENS])

    def gradient():
        return torch.autograd.grad(model(tokens, labels=tokens).loss, weight)

    plain = gradient()
    with fast_cpu_kernels(model), bf16_products(model):
        torch.testing.assert_close(gradient(), plain, atol=1e-5, rtol=1e-3)


def test_an_error_while_rounding_leaves_the_products_exact():
    with running() as runner:
        plain = logits_of(runner.model, TOKENS)
        with pytest.raises(KeyboardInterrupt), runner.bf16():
            assert not torch.equal(logits_of(runner.model, TOKENS), plain)
            raise KeyboardInterrupt
        assert torch.equal(logits_of(runner.model, TOKENS), plain)


@pytest.mark.parametrize("prefix", [0, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_passes_over_a_tree_stay_near_the_exact_ones(family, prefix):
    spans = [Span((3, 4, 5, 6, *range(start, start + 6)), 4) for start in (7, 11, 20)]
    with running(tiny_model(family)) as runner:
        batch = lay_out(spans, runner.widest, prefix if runner.caches_prefix else 0)
        exact = runner.hidden(batch)
        with runner.bf16():
            assert (runner.hidden(batch) - exact).norm() < 0.05 * exact.norm()
        assert torch.equal(runner.hidden(batch), exact)


def test_bf16_attention_and_its_gradients_agree_with_pytorchs():
    rng = torch.Generator().manual_seed(0)
    shapes = (2, 6, 5, 8), (2, 2, 9, 8), (2, 2, 9, 8)
    inputs = [torch.randn(shape, generator=rng, requires_grad=True) for shape in shapes]
    mask = torch.full((2, 1, 5, 9), torch.finfo(torch.float32).min).triu(5)
    ours, _ = attention.attend_in_bf16(None, *inputs, attention_mask=mask, scaling=0.3)
    theirs = torch.nn.functional.scaled_dot_product_attention(*inputs, mask, scale=0.3, enable_gqa=True)
    sides = [
        (out, *torch.autograd.grad(out.square().sum(), inputs)) for out in (ours.transpose(1, 2), theirs)
    ]
    for rounded, exact in zip(*sides, strict=True):
        assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.02
