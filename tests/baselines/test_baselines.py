import copy
from itertools import permutations

import peft
import pytest
import torch
from plain import chat_rows, greedy, running, state_of
from tiny import tiny_model

from rasteer.baselines import guarded
from rasteer.baselines.adapter import new_lora
from rasteer.baselines.caa import ActivationAddition, AddedVector
from rasteer.baselines.circuit import Circuit, Pair, circuit_heads, patching_effects
from rasteer.baselines.few_shot import FewShot, with_examples
from rasteer.baselines.guarded import GuardedIa3, GuardedLora
from rasteer.baselines.restricted import Restricted
from rasteer.baselines.scaling import RandomHeads
from rasteer.baselines.unguarded import LoraPlain
from rasteer.measure.accuracy import score_change
from rasteer.measure.kl import mean_kls
from rasteer.methods.base import NotApplicable
from rasteer.model.hooks.peft_adapter import PeftAdapter, all_linear, holder_name
from rasteer.tasks import load_task


def proposed(method):
    return method.propose(method.context.train, True)


def kls_of(context, changes):
    return mean_kls(context.runner, context.guard.samples("train"), changes)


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
def test_patching_many_heads_at_once_equals_one_at_a_time(method_of, family, batch_tokens):
    runner = method_of(Circuit, family).context.runner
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


def test_patching_needs_answers_that_differ(method_of):
    context = method_of(Circuit).context
    assert len(set(circuit_heads(context.runner, context.train, 0, 3))) == 8
    with pytest.raises(NotApplicable, match="answers differ"):
        circuit_heads(context.runner, context.train[:4], 0)


def test_random_heads_are_distinct_and_follow_the_seed(method_of):
    method = method_of(RandomHeads)
    assert method.ordered(4) == method.ordered(100)[:4]
    assert len(set(method.ordered(100))) == 8
    assert method.ordered(8) != sorted(method.ordered(8))


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_the_added_vector_is_right_less_wrong(method_of, rows, family):
    method = method_of(ActivationAddition, family, [rows[0], rows[6]])
    context = method.context
    runner, [example] = context.runner, context.train
    tokens = example.answer.tokens[0], int(logits_of(runner, example.context)[-1].argmax())
    right, wrong = (
        runner.model(torch.tensor([(*example.context, token)]), output_hidden_states=True).hidden_states[1][
            0, -1
        ]
        for token in tokens
    )
    torch.testing.assert_close(method.vectors()[0], right - wrong, atol=1e-4, rtol=0)
    none, weak, double = kls_of(
        context, [AddedVector(0, right - wrong).at_strength(s) for s in (0, 0.01, 0.02)]
    )
    assert none == 0
    assert double == pytest.approx(4 * weak, rel=0.1)


def test_restricted_decoding_picks_the_best_valid_token(method_of):
    task = [
        {
            "prompt": f"{chr(40 + number)} is {chr(120 - number % 24)}",
            "answer": ")]}"[number % 3],
            "split": split,
        }
        for number, split in enumerate(["train"] * 6 + ["dev"] * 24)
    ]
    method = method_of(Restricted, task=task)
    context = method.context
    valid = sorted({example.answer.tokens[0] for example in context.train})
    picked = [
        valid[logits_of(context.runner, example.context)[-1, valid].argmax()] for example in context.dev
    ]
    expected = [example.answer.tokens == (token,) for example, token in zip(context.dev, picked, strict=True)]
    assert any(expected)
    assert not all(expected)
    for scorer in (method.greedy, method.likeliest):
        assert [outcome.by_tokens for outcome in scorer(context.dev)] == expected


def test_restricted_decoding_gives_one_answer_though_some_begin_others(method_of):
    answers = ["]", "]}", "]}]", "}"]
    task = [{"prompt": "a", "answer": answer, "split": "train"} for answer in answers]
    task += [{"prompt": "b", "answer": answer, "split": "dev"} for answer in [*answers, "unseen"]]
    method = method_of(Restricted, task=task)
    context = method.context
    for scorer in (method.greedy, method.likeliest):
        right = [outcome.by_tokens for outcome in scorer(context.dev)]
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
def test_restriction_says_why_it_does_not_apply(method_of, rows, change, reason):
    with pytest.raises(NotApplicable, match=reason):
        proposed(method_of(Restricted, task=[row | change(row) for row in rows]))


def test_restriction_needs_dev_rows(method_of):
    method = method_of(Restricted)
    method.context.dev.clear()
    with pytest.raises(NotApplicable, match="needs dev rows"):
        proposed(method)


@pytest.mark.parametrize(("kind", "in_mlp"), [(GuardedLora, 48 + 32), (LoraPlain, 2 * (48 + 32))])
def test_each_lora_covers_the_stated_modules(method_of, kind, in_mlp):
    in_attention = (32 + 3 * 32) + (32 + 32)
    assert proposed(method_of(kind, steps=1))[0].change.size == 2 * 8 * (in_attention + in_mlp)


@pytest.mark.parametrize("kind", [GuardedLora, GuardedIa3])
@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox"])
def test_training_raises_the_margins_and_strength_scales_the_change(method_of, kind, family):
    method = method_of(kind, family, steps=6)
    context, full = method.context, next(c.change for c in proposed(method) if c.preferred)
    none, half = full.at_strength(0.0), full.at_strength(0.5)
    before, after = (
        sum(o.margin for o in score_change(context.runner, context.train, c, "")) for c in (none, full)
    )
    assert after > before
    kls = kls_of(context, [none, half, full])
    assert kls[0] == 0
    assert kls[2] == pytest.approx(4 * kls[1], rel=0.2)


def test_a_guarded_lora_learns_whole_replies_at_the_best_of_several_rates(method_of):
    method = method_of(GuardedLora, "llama", chat_rows(), steps=40, max_kl=10.0, match="text")
    context, finished = method.context, [c for c in proposed(method) if c.preferred]
    right = [sum(o.by_text for o in context.score(c, context.dev, "")) for c in finished]
    assert right[0] < right[-1] == len(context.dev)


def test_each_learning_rate_starts_from_a_fresh_adapter(method_of, monkeypatch, tmp_path):
    states = []
    for factors in ((1, 3), (3,)):
        monkeypatch.setenv("RASTEER_CACHE", str(tmp_path / str(len(factors))))
        monkeypatch.setattr(guarded, "BASELINES", guarded.BASELINES.replace(chat_rate_factors=factors))
        candidates = proposed(method_of(GuardedLora, "llama", chat_rows(), steps=2))
        states.append([c.change.state for c in candidates if c.preferred][-1])
    torch.testing.assert_close(*states)


def test_the_penalty_holds_an_adapter_back(method_of, monkeypatch):
    monkeypatch.setattr(GuardedLora, "learning_rate", 0.01)
    kls = []
    for max_kl in (1e-6, 10.0):
        method = method_of(GuardedLora, max_kl=max_kl, steps=20)
        kls += kls_of(method.context, [c.change for c in proposed(method) if c.preferred])
    assert kls[0] < kls[1] / 2


def test_a_baseline_s_lora_adds_to_the_model_s_own_and_leaves_that_as_it_was():
    own = peft.LoraConfig(target_modules=["o_proj", "q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model("llama"), own).eval()
    merged, before, logits = copy.deepcopy(model).merge_and_unload(), state_of(model), []
    for base in (model, merged):
        with running(base) as runner:
            paths = all_linear(runner)
            config = peft.LoraConfig(target_modules=list(map(holder_name, paths)), init_lora_weights=False)
            with PeftAdapter(base, paths, config, seed=0).applied():
                logits.append(logits_of(runner, (5, 6, 7)))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    assert not torch.allclose(logits[0], logits_of(runner, (5, 6, 7)), atol=0.01)
    assert state_of(model) == before


def test_plain_lora_takes_the_steps_that_peft_takes_on_padded_rows(method_of):
    method = method_of(LoraPlain, "llama")
    runner, rows = method.context.runner, method.context.train[4:10]
    paths = all_linear(runner)
    adapter = new_lora(method.context, paths)
    theirs = peft.get_peft_model(
        copy.deepcopy(runner.model), peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    )
    weights = {
        holder_name(name.removeprefix("base_model.model.").partition(".lora")[0])
        + name[name.index(".lora") :]: weight
        for name, weight in theirs.named_parameters()
        if weight.requires_grad
    }
    assert weights.keys() == adapter.initial.keys()
    for name, weight in weights.items():
        weight.data.copy_(adapter.initial[name])
    pad = torch.nn.utils.rnn.pad_sequence
    tokens = pad([torch.tensor(row.context + row.answer.tokens) for row in rows], True)
    labels = pad([torch.tensor((-100,) * len(row.context) + row.answer.tokens) for row in rows], True, -100)
    optimiser = torch.optim.AdamW(weights.values(), weight_decay=0.0)
    for step in range(3):
        optimiser.param_groups[0]["lr"] = 1e-3 * (1 - step / 3)
        optimiser.zero_grad()
        theirs(input_ids=tokens, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimiser.step()
    torch.testing.assert_close(
        method._trained(adapter, rows, 1e-3), {n: w.data for n, w in weights.items()}, atol=1e-4, rtol=0
    )


def test_worked_examples_follow_the_system_prompt():
    def chat(question, answer):
        return {"system": "Be brief.", "prompt": question, "answer": answer}

    first, second, asked = load_task([chat("a", "1"), chat("b", "2"), chat("c", "3")]).rows
    turns = with_examples(asked.prompt, [first, second]).messages
    assert [turn["content"] for turn in turns] == ["Be brief.", "a", "1", "b", "2", "c"]
    assert [turn["role"] for turn in turns] == ["system", *["user", "assistant"] * 2, "user"]


def test_few_shot_scores_the_prompt_with_its_examples(method_of):
    task = [{"prompt": f"{n} is", "answer": " red", "split": "train" if n < 3 else "dev"} for n in range(5)]
    method = method_of(FewShot, task=task)
    (candidate,), runner = proposed(method), method.context.runner
    said = candidate.scorer(method.context.dev[:1])[0].said
    prompts = ["\n\n".join([*(f"{n} is red" for n in order), "3 is"]) for order in permutations(range(3))]
    written = {runner.encoder.pieces[greedy(runner.model, runner.encoder.encode(p), 1)[0]] for p in prompts}
    assert candidate.label == "3 examples"
    assert said in written
    assert candidate.scorer(method.context.dev)[0].margin != method.context.base(method.context.dev)[0].margin
