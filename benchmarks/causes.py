"""`explain`'s causes against silencing every head: docs/diagnosis.md.

The true effects come from plain passes with many heads to a batch. Silencing one head a pass is timed on
every 24th head, and scaled up. Times are CPU seconds, and loading the model is left out.
"""

import argparse
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
import transformers

import rasteer
from rasteer.diagnosis.causal import attribution
from rasteer.model.anatomy.sites import discover

WORST, BATCH = 6, 24
# Each is (prompt, answer, wrong answer). None of them played a part in choosing the shortlist's sizes.
PROMPTS = {
    "openai-community/gpt2": [
        ("The keys to the cabinet", " are", " is"),
        ("The capital of Australia is", " Canberra", " Sydney"),
        ("#print the string 41\nprint(str(str(41", ")))", "))"),
        ("After Mary and John went out, John gave it to", " Mary", " John"),
        ("The doctor said that", " she", " he"),
        ("Three times four is", " twelve", " four"),
        ("The opposite of heavy is", " light", " heavy"),
        ("A robin is not a", " fish", " bird"),
        ("The war lasted from 1732 to 17", "45", "12"),
        ("I hated every minute. The film was", " bad", " good"),
    ],
    "EleutherAI/pythia-160m": [
        ("The dog near the tall trees", " is", " are"),
        ("The largest planet is", " Jupiter", " the"),
        ("y = max(a[0], b[1", "])", "]"),
        ("When Paul met Sara, Sara handed a book to", " Paul", " Sara"),
        ("The girls blamed", " themselves", " herself"),
        ("2, 4, 6, 8,", " 10", " 9"),
        ("Yesterday she", " went", " goes"),
        ("The Louvre is in the city of", " Paris", " London"),
        ("for i in range(n):\n    total +=", " i", " 1"),
        ("Ice feels very", " cold", " hot"),
    ],
    "HuggingFaceTB/SmolLM2-135M-Instruct": [
        ("The label on the bottles", " is", " are"),
        ("The capital of Turkey is", " Ankara", " Istanbul"),
        ("7 + 8 = 1", "5", "4"),
        ("Lisa and Mark ate, and Mark passed the salt to", " Lisa", " Mark"),
        ("Is a whale a fish? Answer:", " No", " Yes"),
        ("The day before Sunday is", " Saturday", " Monday"),
        ("The plural of mouse is", " mice", " mouse"),
        ("She ate", " an", " a"),
        ("The French word for dog is", " chien", " dog"),
        ("Review: not bad at all. Sentiment:", " positive", " negative"),
    ],
}


@contextmanager
def timed(seconds: Counter, name: str, scale: float = 1) -> Iterator[None]:
    started = time.process_time()
    yield
    seconds[name] += scale * (time.process_time() - started)


@torch.no_grad()
def differences(model, tokens: list[int], pair: list[int], heads: list) -> list[float]:
    """(right logit - wrong logit), with each of `heads` silenced on a line of its own. None silences none."""

    def silence(line: int, inputs: slice, module, args: tuple) -> None:
        args[0][line, :, inputs] = 0

    with ExitStack() as hooks:
        for line, head in enumerate(heads):
            if head:
                site, index = head
                inputs = slice(index * site.width, (index + 1) * site.width)
                hooks.enter_context(site.module.register_forward_pre_hook(partial(silence, line, inputs)))
        logits = model(torch.tensor([tokens] * len(heads)), use_cache=False, logits_to_keep=1).logits[:, -1]
    return (logits[:, pair[0]] - logits[:, pair[1]]).tolist()


def brute_force(model, heads: list, tokens: list[int], pair: list[int], seconds: Counter) -> dict[str, float]:
    with timed(seconds, "batched"):
        (whole,) = differences(model, tokens, pair, [None])
        batches = [heads[start : start + BATCH] for start in range(0, len(heads), BATCH)]
        values = [value for batch in batches for value in differences(model, tokens, pair, batch)]
    with timed(seconds, "in turn", len(heads) / len(heads[::BATCH])):
        for head in heads[::BATCH]:
            differences(model, tokens, pair, [head])
    return {
        f"L{site.layer}H{index}": whole - value for (site, index), value in zip(heads, values, strict=True)
    }


def explain(
    model, tokenizer, case: tuple[str, str, str], seconds: Counter
) -> tuple[dict, list[int], list[int]]:
    """The explanation, the tokens that it ran on, and its right and wrong token."""
    measure_causes = attribution._measure_causes

    def measure(*arguments):
        with timed(seconds, "causes"):
            return measure_causes(*arguments)

    with (
        timed(seconds, "explain"),
        mock.patch.object(attribution, "_measure_causes", side_effect=measure) as spy,
    ):
        result = rasteer.explain((model, tokenizer), case[0], case[1], against=case[2], top=WORST)
    _, tokens, pair, *_ = spy.call_args.args
    return result.before, list(tokens), [pair.right, pair.wrong]


def measure_model(name: str) -> Counter:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, totals = transformers.AutoTokenizer.from_pretrained(name), Counter()
    heads = [(site, n) for site in discover(model).sites if site.kind == "heads" for n in range(site.count)]
    for case in PROMPTS[name]:
        explained, tokens, pair = explain(model, tokenizer, case, totals)
        true = brute_force(model, heads, tokens, pair, totals)
        causes, head_causes = (
            {c["name"]: c["effect"] for c in explained[key]} for key in ("causes", "head_causes")
        )
        worst_heads, worst = (sorted(effects, key=effects.get)[:WORST] for effects in (true, causes | true))
        totals.update(
            wanted=WORST,
            heads=len(head_causes.keys() & worst_heads),
            both=len(causes.keys() & worst),
            mixed=len(causes.keys() & worst_heads),
            unequal=sum(abs(effect - true[head]) > 0.01 for head, effect in head_causes.items()),
        )
    return totals


def report(name: str, totals: Counter) -> None:
    listed = [f"{totals[key]} of {totals['wanted']}" for key in ("heads", "both", "mixed")]
    pairs = ("causes", "in turn"), ("causes", "batched"), ("explain", "in turn")
    ratios = [f"{totals[ours] / totals[theirs]:.2f}" for ours, theirs in pairs]
    print(name, *listed, totals["unequal"], *ratios, f"{totals['in turn']:.0f}", sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=list(PROMPTS), help="by default, all")
    print(
        "model | worst heads in head_causes | worst of heads and listed neurons in causes | worst heads in "
        "causes | effects off by 0.01 | causes / in turn | causes / batched | explain / in turn | in turn, s"
    )
    totals = Counter()
    for name in parser.parse_args().model or PROMPTS:
        report(name, figures := measure_model(name))
        totals.update(figures)
    report("all", totals)


if __name__ == "__main__":
    main()
