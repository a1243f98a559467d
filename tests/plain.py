"""Slow, plain ways to do what rasteer does fast, and small tasks to do it on."""

import copy
import json
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from tiny import tiny_model, tiny_tokenizer

import rasteer
from rasteer.commands.shared.opening import opened
from rasteer.config.shared import ModelOptions
from rasteer.measure.examples import encode_rows
from rasteer.model.anatomy.sites import discover
from rasteer.patches.low_rank import LowRank, rounded
from rasteer.tasks import load_task

# Random models need a wide budget, and little guard text.
QUICK = {"max_kl": 1.0, "guard_tokens": 512, "steps": 8}


@contextmanager
def running(model=None, tokenizer=None, **options):
    if isinstance(model, str):
        options.setdefault("device", "cpu")  # Where the tests' oracles run.
    else:
        tokenizer = tokenizer or tiny_tokenizer()
    with opened(model or tiny_model(), ModelOptions(tokenizer=tokenizer, **options)) as runner:
        yield runner


def examples_of(runner, rows):
    return encode_rows(runner.encoder, load_task([{"split": "train", **row} for row in rows]).rows)


def patch_of(**gains):
    by_kind = {
        kind: {n: g for n, g in gains.items() if kind[0].upper() in n} for kind in ("heads", "neurons")
    }
    return rasteer.Patch.from_dict({"format": 1, "model": {"name": "tiny"}, **by_kind})


def low_rank_patch(model, rank=2, sites=slice(None), seed=0, **gains):
    """A patch of format 2 with a random update, and any gains."""
    rng, anatomy = np.random.default_rng(seed), discover(model)
    factors = {
        site.name: rounded(
            0.2 * rng.normal(size=(rank, site.count * site.width)),
            0.2 * rng.normal(size=(anatomy.shape.hidden, rank)),
        )
        for site in anatomy.sites[sites]
    }
    return replace(patch_of(**gains), update=LowRank(factors))


def merged(model, patch):
    """A copy of the model with the whole patch in its weights."""
    edited = copy.deepcopy(model)
    for site in discover(edited).sites:
        if site.name in patch.update.factors:
            down, up = (torch.tensor(factor).float() for factor in patch.update.factors[site.name])
            site.module.weight.data += (
                up @ down if isinstance(site.module, torch.nn.Linear) else (up @ down).T
            )
    return folded(edited, patch.gains)


def folded(model, gains):
    """A copy of the model with the gains multiplied into its weights."""
    edited = copy.deepcopy(model)
    sites = {(site.layer, site.kind[0].upper()): site for site in discover(edited).sites}
    for name, gain in gains.items():
        letter = "H" if "H" in name else "N"
        layer, index = map(int, name[1:].split(letter))
        site = sites[layer, letter]
        weight = site.module.weight.data
        by_input = weight.T if isinstance(site.module, torch.nn.Linear) else weight
        by_input[index * site.width : (index + 1) * site.width] *= gain
    return edited


@torch.no_grad()
def logits_of(model, tokens):
    return model(input_ids=torch.tensor([list(tokens)])).logits[0].float()


def greedy(model, tokens, count):
    written = list(tokens)
    for _ in range(count):
        written.append(int(logits_of(model, written)[-1].argmax()))
    return written[len(tokens) :]


def scripted(script):
    """A model that answers the token before with the next one of `script`, and then ends."""
    model, tokenizer = tiny_model(tie_word_embeddings=False), tiny_tokenizer()
    tokens = [*tokenizer.convert_tokens_to_ids(script), 0]
    for name, weight in model.named_parameters():
        weight.data.fill_(1.0 if "ln_" in name and name.endswith("weight") else 0.0)
    model.transformer.wpe.weight.data[:, -1] = 0.01
    for place, (token, following) in enumerate(zip(tokens, tokens[1:], strict=False)):  # noqa: RUF007
        model.transformer.wte.weight.data[token, place] = model.lm_head.weight.data[following, place] = 5.0
    return model, tokenizer


def colour_rows(model, tokenizer, count=60):
    """The last word sets the colour, and the colours are dealt so that this model gets most rows wrong."""
    rows = [
        {"prompt": f"{n} {word}", "answer": answer, "distractors": [wrong], "group": word}
        for n in range(count)
        for word, answer, wrong in (("yes", " red", " blue"), ("no", " blue", " red"))
    ]
    if rasteer.evaluate(model, rows, tokenizer=tokenizer, split="all").accuracy <= 0.5:
        return rows
    return [row | {"answer": row["distractors"][0], "distractors": [row["answer"]]} for row in rows]


def chat_rows(count=130):
    """The last word of the message sets the reply, which must then end."""
    splits = ("train", "train", "train", "dev", "test")
    return [
        {
            "messages": [
                {"role": "system", "content": "red or blue"},
                {"role": "user", "content": f"{n} {('yes', 'no')[n % 2]}"},
                {"role": "assistant", "content": ("red", "blue")[n % 2]},
            ],
            "split": splits[n % 5],
        }
        for n in range(count)
    ]


def load_prompts(source, column=None):
    return [(row.prompt, row.where) for row in load_task(source, column=column, answers=False).rows]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def state_of(model):
    """All that rasteer promises to leave as it was."""
    return (
        {
            name: (weight.tolist(), weight.requires_grad, weight.grad)
            for name, weight in model.named_parameters()
        },
        [(m.training, list(m._forward_hooks), list(m._forward_pre_hooks)) for m in model.modules()],
        [vars(m).get("forward") for m in model.modules()],
        model.generation_config.to_dict(),
    )
