import pytest
import torch
import transformers

from rasteer.baselines.addition import Addition
from rasteer.baselines.circuit import Pair, circuit_heads, patching_effects
from rasteer.baselines.ia3 import Ia3
from rasteer.baselines.lora import Lora
from rasteer.baselines.random_heads import RandomHeads
from rasteer.baselines.restricted import GREEDY, LIKELIEST, Restricted
from rasteer.baselines.rival import NotApplicable
from rasteer.baselines.tuning import kls_of, tune


def logits_of(runner, tokens):
    return runner.model(torch.tensor([tokens])).logits[0].detach()


def patched_lead(runner, pair, site, head):
    """Activation patching in the plain way: one whole pass for one head."""
    donors, columns = [], slice(head * site.width, (head + 1) * site.width)

    def patch(module, args):
        inputs = args[0].clone()
        inputs[0, -1, columns] = donors[0][0, -1, columns]
        return (inputs,)

    with site.module.register_forward_pre_hook(lambda module, args: donors.append(args[0])):
        logits_of(runner, pair.other)
    with site.module.register_forward_pre_hook(patch):
        logits = logits_of(runner, pair.clean)[-1]
    return logits[pair.right] - logits[pair.wrong]


@pytest.mark.parametrize(("family", "batch_tokens"), [("gpt2", 1024), ("llama", 4), ("bloom", 1024)])
def test_patching_many_heads_at_once_equals_one_at_a_time(bench_of, family, batch_tokens):
    runner = bench_of(family).runner
    runner.batch_tokens = batch_tokens
    pair = Pair((5, 9, 40, 7), 11, (8, 30, 31), 12)
    clean = logits_of(runner, pair.clean)[-1]
    sites = [site for site in runner.anatomy.sites if site.kind == "heads"]
    leads = torch.stack(
        [patched_lead(runner, pair, site, head) for site in sites for head in range(site.count)]
    )
    effects = patching_effects(runner, pair, runner.anatomy.token_vectors())
    assert effects.abs().max() > 0.01
    torch.testing.assert_close(effects, clean[11] - clean[12] - leads, atol=1e-4, rtol=0)


def test_patching_needs_answers_that_differ(bench_of):
    bench = bench_of()
    assert len(set(circuit_heads(bench.runner, bench.train, 0, 3))) == 8
    with pytest.raises(NotApplicable, match="answers differ"):
        circuit_heads(bench.runner, bench.train[:4], 0)


def test_random_heads_are_distinct_and_follow_the_seed(bench_of):
    rival = RandomHeads(bench_of(), [4], [2.0])
    assert rival.ordered(4) == rival.ordered(100)[:4]
    assert len(set(rival.ordered(100))) == 8
    assert rival.ordered(8) != sorted(rival.ordered(8))


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_the_added_vector_is_right_less_wrong(bench_of, rows, family):
    bench = bench_of(family, [rows[0], rows[6]])
    runner, [example] = bench.runner, bench.train
    tokens = example.answer.tokens[0], int(logits_of(runner, example.context)[-1].argmax())
    right, wrong = (
        runner.model(torch.tensor([(*example.context, token)]), output_hidden_states=True).hidden_states[1][
            0, -1
        ]
        for token in tokens
    )
    rival = Addition(bench)
    torch.testing.assert_close(rival.vectors()[0], right - wrong, atol=1e-4, rtol=0)
    settings = [{"layer": 0, "strength": strength} for strength in (0, 0.01, 0.02)]
    none, weak, double = kls_of(rival, settings, bench.guard.held_out("choose"))
    assert none == 0
    assert double == pytest.approx(4 * weak, rel=0.1)


def test_restricted_decoding_picks_the_best_valid_token(bench_of):
    task = [
        {
            "prompt": f"{chr(40 + number)} is {chr(120 - number % 24)}",
            "answer": ")]}"[number % 3],
            "split": split,
        }
        for number, split in enumerate(["train"] * 6 + ["dev"] * 24)
    ]
    bench = bench_of(task=task)
    valid = sorted({example.answer.tokens[0] for example in bench.train})
    picked = [valid[logits_of(bench.runner, example.context)[-1, valid].argmax()] for example in bench.dev]
    expected = [example.answer.tokens == (token,) for example, token in zip(bench.dev, picked, strict=True)]
    assert any(expected)
    assert not all(expected)
    for setting in (GREEDY, LIKELIEST):
        assert [outcome.by_tokens for outcome in Restricted(bench).score(setting, bench.dev)] == expected


def test_restricted_decoding_gives_one_answer_though_some_begin_others(bench_of):
    answers = ["]", "]}", "]}]", "}"]
    task = [{"prompt": "a", "answer": answer, "split": "train"} for answer in answers]
    task += [{"prompt": "b", "answer": answer, "split": "dev"} for answer in [*answers, "unseen"]]
    bench = bench_of(task=task)
    for setting in (GREEDY, LIKELIEST):
        right = [outcome.by_tokens for outcome in Restricted(bench).score(setting, bench.dev)]
        assert sum(right[:-1]) == 1
        assert not right[-1]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda row: {"distractors": ["]"]}, "distractors"),
        (lambda row: {"answer": ")"}, "same answer"),
        (lambda row: {"answer": " " + row["prompt"][-3:]}, "closed set"),
    ],
)
def test_restriction_says_why_it_does_not_apply(bench_of, rows, change, reason):
    with pytest.raises(NotApplicable, match=reason):
        tune(Restricted(bench_of(task=[row | change(row) for row in rows])))


def test_lora_has_the_stated_size_on_gpt2(bench_of):
    def size(hidden, inner, layers):
        return layers * 8 * ((hidden + 3 * hidden) + (hidden + hidden) + (inner + hidden))

    gpt2 = transformers.GPT2Config()
    assert Lora(bench_of()).size({}) == size(32, 48, 2)
    assert size(gpt2.n_embd, 4 * gpt2.n_embd, gpt2.n_layer) == 811_008


@pytest.mark.parametrize("kind", [Lora, Ia3])
@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox"])
def test_training_raises_the_margins_and_strength_scales_the_change(bench_of, kind, family):
    bench = bench_of(family)
    rival = kind(bench, 6)
    none, half, full = ({"step": 6, "strength": strength} for strength in (0.0, 0.5, 1.0))
    before, after = (sum(o.margin for o in rival.score(setting, bench.train)) for setting in (none, full))
    assert after > before
    kls = kls_of(rival, [none, half, full], bench.guard.samples("fit"))
    assert kls[0] == 0
    assert kls[2] == pytest.approx(4 * kls[1], rel=0.2)


def test_the_penalty_holds_an_adapter_back(bench_of, monkeypatch):
    monkeypatch.setattr(Lora, "learning_rate", 0.01)
    kls = []
    for max_kl in (1e-6, 10.0):
        bench = bench_of(max_kl=max_kl)
        kls += kls_of(Lora(bench, 20), [{"step": 20, "strength": 1.0}], bench.guard.samples("fit"))
    assert kls[0] < kls[1] / 2


def test_a_model_with_an_adapter_gets_no_second_one(bench_of):
    bench = bench_of()
    bench.runner.model.peft_config = {"default": object()}
    with pytest.raises(NotApplicable, match="already holds"):
        tune(Lora(bench))
