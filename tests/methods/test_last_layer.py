"""The update of the last layer alone, which a rule is tried with first."""

import random
from dataclasses import replace

import pytest
import torch
from plain import greedy, running
from tiny import tiny_model

from rasteer.config.methods import LastLayerConfig
from rasteer.measure.guard import Guard, Passage
from rasteer.methods.adapt.choices import Choices, recurring_edits
from rasteer.methods.adapt.last_layer import LastLayer, last_site
from rasteer.methods.adapt.targets import Edited
from rasteer.methods.context import Context
from rasteer.model.hooks.steering import updated

CONFIG = LastLayerConfig()
END = 7


def layer_of(runner, config=CONFIG):
    context = Context(runner, Guard(runner, tokens=48), [], [], [], "text", 1.0)
    return LastLayer(context, last_site(runner.anatomy, runner.anatomy.sites), config)


def replies(model, count, seed=0):
    rng = random.Random(seed)
    prompts = [tuple(rng.choices(range(10, 200), k=5)) for _ in range(count)]
    return [Passage((*prompt, *greedy(model, prompt, 4)), 5) for prompt in prompts]


def ended_early(passage):
    return Edited(Passage((*passage.tokens[:7], END), 5), [2])


def logits_at(runner, passages):
    return torch.cat([runner.model(torch.tensor([one.tokens])).logits[0, 4:-1] for one in passages])


@pytest.mark.parametrize("family", ["gpt2", "llama", "gptj", "gemma2", "granite"])
@torch.no_grad()
def test_the_logits_that_training_sees_are_the_models_own(family):
    model = tiny_model(family)
    model.config.final_logit_softcapping = None
    with running(model) as runner:
        layer, marked = layer_of(runner), [ended_early(one) for one in replies(model, 4)]
        site, passages = layer._site, [one.passage for one in marked]
        positions = layer._positions(passages)
        edits = recurring_edits(marked, positions.top[:, 0].tolist(), CONFIG)
        choices = Choices(layer._anatomy, site, positions, edits, CONFIG)
        rng = torch.Generator().manual_seed(0)
        down = torch.randn(2, positions.inputs.shape[1], generator=rng) * 0.003
        up = torch.randn(runner.shape.hidden, 2, generator=rng) * 0.003
        before = logits_at(runner, passages).gather(1, positions.top)
        factors = down @ choices._input_whitener, choices._output_whitener.T @ up
        with updated([site], {site.name: factors}):
            after = logits_at(runner, passages).gather(1, positions.top)
        expected = choices._read(down, up)[0][:, : CONFIG.rivals]
        constant = runner.anatomy.logits(runner.anatomy.final_norm.bias[None])[0][positions.top]
    torch.testing.assert_close(positions.logits, before, atol=1e-4, rtol=1e-4)
    # The final norm's divisor moves too, which scales what the stream adds to all of a position's logits.
    stream, missed = before - constant, after - expected
    missed -= stream * (missed * stream).sum(1, keepdim=True) / stream.square().sum(1, keepdim=True)
    # Gemma has one more norm, after the site.
    assert missed.norm() < (0.4 if family == "gemma2" else 0.02) * (after - before).norm()


def test_the_edits_are_made_and_the_held_replies_stay():
    model = tiny_model("llama", intermediate_size=256)
    passages = replies(model, 8)
    marked, held = [ended_early(one) for one in passages[:4]], passages[4:]
    with running(model) as runner:
        layer = layer_of(runner, CONFIG.replace(weight_decay=0.01, lifted_odds=1.0))
        layer.learn(held, marked)
        with layer.applied():
            for passage in [*(one.passage for one in marked), *held]:
                assert tuple(greedy(model, passage.tokens[:5], len(passage))) == passage.tokens[5:]
    assert list(layer.update.factors) == [f"L{runner.shape.layers - 1}.mlp"]


def test_only_edits_that_recur_are_lifted_and_unaided_choices_count_less():
    def reply(*tokens, places=()):
        return Edited(Passage((1, *tokens)), places)

    cut, word = reply(20, END, places=[1]), reply(30, 31, places=[0])
    edits = recurring_edits(
        [cut, cut, word, reply(20, END), reply(21, END)], [20, 50, 20, 51, 60, 31] * 2, CONFIG
    )
    assert edits.lifts == [(1, END, 1), (3, END, 1), (7, END, CONFIG.unaided_weight)]
    assert (edits.written, edits.replaced, edits.marked, edits.everyday) == ([END], [], [1, 3, 4], 10)
    after_markup = recurring_edits([word, reply(40, 41, places=[0])], [9, 31, 9, 41], CONFIG)
    assert (after_markup.lifts, after_markup.replaced) == ([(0, 30, 1), (2, 40, 1)], [9])
    assert recurring_edits([cut, word], [20, 50, 60, 31], CONFIG) is None


def test_a_cut_of_markup_is_learnt_though_no_written_token_recurs():
    model = tiny_model("llama", intermediate_size=256)
    (passage,) = replies(model, 1)
    marked = [Edited(Passage((*passage.tokens[:5], word), 5), [0]) for word in (201, 202)]
    with running(model) as runner:
        layer = layer_of(runner, CONFIG.replace(weight_decay=0.01))
        layer.learn([], marked)
        with layer.applied():
            assert greedy(model, passage.tokens[:5], 1)[0] != passage.tokens[5]


def test_there_is_no_last_site_without_a_lens_or_without_the_last_mlp():
    with running() as runner:
        anatomy = runner.anatomy
    assert last_site(replace(anatomy, final=None), anatomy.sites) is None
    assert last_site(anatomy, [site for site in anatomy.sites if site.kind == "heads"]) is None
