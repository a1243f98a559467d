import pytest
import torch
from plain import folded, greedy, logits_of, patch_of, state_of
from tiny import tiny_model, tiny_tokenizer

import rasteer

TOKENS = (5, 80, 33, 290)
GAINS = {"L0H1": 3.0, "L1N5": 0.0, "L1H3": 0.2}


def test_an_exception_leaves_the_model_as_it_was():
    model = tiny_model("llama").train()
    model.model.layers[0].eval()
    model.lm_head.weight.requires_grad_(False)
    model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda *_: None)
    before, logits = state_of(model), logits_of(model, TOKENS)
    with pytest.raises(ZeroDivisionError), patch_of(**GAINS).applied(model):
        raise ZeroDivisionError
    assert state_of(model) == before
    assert torch.equal(logits_of(model, TOKENS), logits)


@pytest.mark.parametrize("family", ["gpt2", "llama", "opt"])
def test_generation_agrees_with_the_cache_on_and_off_and_from_edited_weights(family):
    model, tokenizer, patch = tiny_model(family), tiny_tokenizer(), patch_of(**GAINS)
    tokens = tokenizer.encode("x = 1")
    expected = greedy(folded(model, GAINS), tokens, 8)
    with patch.applied(model):
        for use_cache in (True, False):
            written = model.generate(torch.tensor([tokens]), max_new_tokens=8, use_cache=use_cache)
            assert written[0, len(tokens) :].tolist() == expected
    model.generation_config.suppress_tokens = expected
    model.generation_config.repetition_penalty = 5.0
    text = rasteer.generate((model, tokenizer), "x = 1", patch=patch, max_new_tokens=8).text
    assert text == tokenizer.decode(expected)


def test_a_doubled_activation_near_the_fp16_limit_does_not_overflow():
    model = tiny_model("llama")
    mlp = model.model.layers[0].mlp
    mlp.gate_proj.bias.data[4] = mlp.up_proj.bias.data[4] = 200.0
    mlp.down_proj.weight.data[:, 4] *= 1e-3
    expected = logits_of(folded(model, {"L0N4": 2.0}), TOKENS)
    with patch_of(L0N4=2.0).applied(model.half()):
        assert torch.allclose(logits_of(model, TOKENS), expected, atol=0.05)


def test_different_patches_nest_but_one_patch_does_not():
    model, first, second = tiny_model(), patch_of(L0H1=2.0), patch_of(L0H1=1.5)
    expected = logits_of(folded(model, {"L0H1": 3.0}), TOKENS)
    with first.applied(model), second.applied(model):
        assert torch.allclose(logits_of(model, TOKENS), expected, atol=1e-4)
        with pytest.raises(rasteer.InputError, match="already applied"), first.applied(model):
            pass
