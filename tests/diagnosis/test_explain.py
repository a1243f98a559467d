import pytest
import torch
from plain import folded, logits_of, low_rank_patch, merged, patch_of, running
from tiny import FAMILIES, tiny_model, tiny_tokenizer

import rasteer
from rasteer.diagnosis.lens.logits import Lens
from rasteer.model.execution.batching import Span, lay_out
from rasteer.model.hooks.capture import capture


def total(side):
    return sum(part["contribution"] for part in side["parts"]) + side["other_heads"] + side["other_neurons"]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_parts_add_up_to_the_models_own_logit_difference(family):
    model, tokenizer, gains = tiny_model(family), tiny_tokenizer(), {"L1H0": 2.0}
    result = rasteer.explain(
        (model, tokenizer), "It is", " red", against=" blue", patch=patch_of(**gains), top=3
    )
    (red,), (blue,) = tokenizer.encode(" red"), tokenizer.encode(" blue")
    for side, own in ((result.before, model), (result.after, folded(model, gains))):
        logits = logits_of(own, tokenizer.encode("It is"))[-1]
        assert total(side) + side["remainder"] == pytest.approx(float(logits[red] - logits[blue]), abs=1e-4)
        assert len(side["parts"]) == 6


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "olmo2", "granite", "cohere"])
def test_without_biases_the_remainder_is_the_embedding_alone(family):
    model, tokenizer = tiny_model(family), tiny_tokenizer()
    seen = {}
    model.model.layers[0].register_forward_pre_hook(lambda _, args: seen.update(start=args[0][0, -1]))
    model.model.norm.register_forward_pre_hook(lambda _, args: seen.update(end=args[0][0, -1]))
    result = rasteer.explain((model, tokenizer), "It is", " red", against=" blue", top=0)
    logits_of(model, tokenizer.encode("It is"))
    start, end = seen["start"], seen["end"]
    spread = torch.std if family == "cohere" else torch.norm
    with torch.no_grad():
        logits = model.lm_head(model.model.norm(start[None, None])[0, 0] * spread(start) / spread(end))
    scale = 0.5 if family in ("granite", "cohere") else 1
    expected = scale * float(logits[tokenizer.encode(" red")[0]] - logits[tokenizer.encode(" blue")[0]])
    assert result.before["remainder"] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "granite"])
def test_a_low_rank_patch_is_explained_as_the_weights_that_hold_it(family):
    model, tokenizer = tiny_model(family), tiny_tokenizer()
    patch, asked = low_rank_patch(model, L1H0=2.0), {"against": " blue", "top": 0}
    after = rasteer.explain((model, tokenizer), "It is", " red", patch=patch, **asked).after
    expected = rasteer.explain((merged(model, patch), tokenizer), "It is", " red", **asked).before
    assert after["says"] == expected["says"]
    for field in ("logit_difference", "remainder"):
        assert after[field] == pytest.approx(expected[field], abs=1e-3)
    ours, theirs = ({p["name"]: p["contribution"] for p in side["parts"]} for side in (after, expected))
    assert ours == pytest.approx(theirs, abs=1e-3)


@pytest.mark.real
@torch.no_grad()
def test_lens_logits_agree_with_transformer_lens():
    from transformer_lens.model_bridge import TransformerBridge

    name, prompt = "distilbert/distilgpt2", "#print the string 558\nprint(str(str(558"
    with running(name) as runner:
        tokens, lens = runner.encoder.encode(prompt), Lens(runner)
        seen = capture(runner, lay_out([Span(tokens, len(tokens) - 1)], 0), runner.anatomy.sites)
        ours = {}
        for site in runner.anatomy.sites:
            writes = (seen.activations[site.path][0, :, None] * site.directions()).view(
                site.count, site.width, -1
            )
            ours[site.kind, site.layer] = lens.logits(writes.sum(1)[:12])
    oracle = TransformerBridge.boot_transformers(name, device="cpu")
    oracle.enable_compatibility_mode(fold_value_biases=False, disable_warnings=True)
    _, cache = oracle.run_with_cache(torch.tensor([tokens]))
    for layer in range(6):
        heads = torch.einsum("hw,hwd->hd", cache[f"blocks.{layer}.attn.hook_z"][0, -1], oracle.W_O[layer])
        neurons = cache[f"blocks.{layer}.mlp.hook_post"][0, -1, :12, None] * oracle.W_out[layer][:12]
        for kind, writes in (("heads", heads), ("neurons", neurons)):
            assert torch.allclose(ours[kind, layer], writes @ oracle.W_U, atol=2e-3, rtol=1e-3)
