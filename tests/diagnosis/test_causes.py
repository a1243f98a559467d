"""The measured half of an explanation, against plain passes of models with edited weights."""

from functools import partial

import pytest
from plain import folded, logits_of, low_rank_patch, merged, running, state_of
from tiny import tiny_model, tiny_tokenizer

import rasteer
from rasteer.diagnosis.causal.prompt_tokens import token_effects
from rasteer.model.hooks.silencing import locate, silencing_effects

TOKENIZER = tiny_tokenizer()
(RED,), (BLUE,) = TOKENIZER.encode(" red"), TOKENIZER.encode(" blue")
PROMPT = "The capital of France is"


def difference(model, tokens):
    logits = logits_of(model, tokens)[-1]
    return float(logits[RED] - logits[BLUE])


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "opt", "bloom", "gemma2", "mixtral", "lfm2"])
def test_silencing_in_one_batch_equals_zeroing_the_weights(family):
    model, tokens = tiny_model(family), tuple(TOKENIZER.encode(PROMPT))
    with running(model, batch_tokens=3 * len(tokens)) as runner:
        positions = list(range(runner.shape.size))[:: -(runner.shape.size // 4)]
        effects = silencing_effects(runner, tokens, RED, BLUE, positions)
    for position in positions:
        silenced = folded(model, {runner.shape.name(position): 0})
        expected = difference(model, tokens) - difference(silenced, tokens)
        assert effects[position] == pytest.approx(expected, abs=1e-4)


def test_causes_and_tokens_are_measured_on_both_sides_of_a_patch():
    model, tokens = tiny_model("llama"), TOKENIZER.encode(PROMPT)
    patch, state = low_rank_patch(model, L1H0=2.0), state_of(model)
    result = rasteer.explain((model, TOKENIZER), PROMPT, " red", against=" blue", patch=patch, top=2)
    assert state_of(model) == state
    for side, own in ((result.before, model), (result.after, merged(model, patch))):
        whole, effects = difference(own, tokens), [cause["effect"] for cause in side["causes"]]
        expected = [whole - difference(folded(own, {cause["name"]: 0}), tokens) for cause in side["causes"]]
        assert len(effects) == 4
        assert effects == sorted(effects) == pytest.approx(expected, abs=1e-3)
        removed = [whole - difference(own, tokens[:at] + tokens[at + 1 :]) for at in range(len(tokens))]
        assert [token["effect"] for token in side["tokens"]] == pytest.approx(removed, abs=1e-3)


def test_the_shortlist_holds_the_worst_of_all_components():
    model, tokens = tiny_model(n_inner=256), tuple(TOKENIZER.encode(PROMPT))
    listed = rasteer.explain((model, TOKENIZER), PROMPT, " red", against=" blue", top=3).before["causes"]
    with running(model) as runner:
        effects = silencing_effects(runner, tokens, RED, BLUE, range(runner.shape.size))
    worst = [runner.shape.name(position) for position in sorted(effects, key=effects.get)[:3]]
    assert [cause["name"] for cause in listed[:3]] == worst


def test_a_long_prompts_tokens_are_removed_in_runs_and_the_last_singly():
    model, text = tiny_model(), "naïve 中文 " + "x = 1\n" * 18
    tokens = tuple(TOKENIZER.encode(text))
    with running(model) as runner:
        listed = token_effects(runner, tokens, (), RED, BLUE)
        lone = token_effects(runner, tokens[:1], (), RED, BLUE)
    assert "".join(token["text"] for token in listed) == text
    alone = [at for at, token in enumerate(listed) if token["span"] == 1]
    assert alone == list(range(len(tokens)))[-32:]
    expected = difference(model, tokens) - difference(model, tokens[: alone[0]] + tokens[alone[0] + 1 :])
    assert listed[alone[0]]["effect"] == pytest.approx(expected, abs=1e-4)
    assert [(token["effect"], token["span"]) for token in lone] == [(0, 0)]


@pytest.mark.parametrize("family", ["llama", "bloom", "lfm2"])
def test_in_a_long_prompt_components_are_silenced_on_its_last_tokens(family):
    model, text = tiny_model(family), "x = 1\n" * 40 + PROMPT
    tokens, patch = TOKENIZER.encode(text), low_rank_patch(model, L1H0=2.0)
    result = rasteer.explain((model, TOKENIZER), text, " red", against=" blue", patch=patch, top=2)
    for side, own in ((result.before, model), (result.after, merged(model, patch))):
        whole = difference(own, tokens)
        assert side["logit_difference"] == pytest.approx(whole, abs=1e-3)
        with running(own) as runner:
            homes = [locate(runner, runner.shape.position(cause["name"])) for cause in side["causes"]]
        for cause, (site, inputs) in zip(side["causes"], homes, strict=True):
            with site.module.register_forward_pre_hook(partial(silence_last_tokens, inputs)):
                assert cause["effect"] == pytest.approx(whole - difference(own, tokens), abs=1e-3)


def silence_last_tokens(inputs, module, args):
    args[0][:, -32:, inputs] = 0


def test_a_long_prompt_is_explained_in_about_twenty_passes_over_it():
    model, text, sizes = tiny_model("llama"), "x = 1\n" * 55 + PROMPT, []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel()))
    rasteer.explain((model, TOKENIZER), text, " red", against=" blue")
    assert sum(sizes) < 25 * len(TOKENIZER.encode(text))


def test_a_chat_reply_that_goes_on_is_explained_at_its_end_of_turn():
    pair = tiny_model("llama"), TOKENIZER
    start = rasteer.generate(pair, "Hi", chat=True, max_new_tokens=1).text
    whole, lenient = (
        rasteer.explain(pair, "Hi", start, chat=True, match=match, max_new_tokens=1, top=1)
        for match in ("text", "prefix")
    )
    assert (whole.right_token, whole.before["correct"], whole.before["ended"]) == ("<|end|>", False, False)
    assert len(whole.before["says"]) > len(start)
    assert lenient.right_token == start
