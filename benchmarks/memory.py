"""Peak memory of each stage of a repair, on a model of Llama-3.1-8B's shape: docs/speed.md.

It runs on fake tensors, so it needs no GPU. rasteer sizes its batches as on a card of `--card` gigabytes.
Every live tensor counts, even one that would lie on the host. The allocator's fragmentation, the kernels'
workspace and the CUDA context do not.
"""

import argparse
import os
import random
from collections.abc import Callable
from unittest import mock

import torch
import transformers
from fake_tensors import FakeTensors
from scale import word_tokenizer

from rasteer.commands.repair.inputs import Sources, encode_inputs
from rasteer.commands.repair.options import RepairConfig
from rasteer.diagnosis.causal.margins import linearise
from rasteer.diagnosis.lens.tokens import describe
from rasteer.measure import guard
from rasteer.measure.accuracy import score
from rasteer.methods.adapt import Adapt
from rasteer.model.execution import passes, probes, products
from rasteer.model.execution import runner as running
from rasteer.model.execution.generation import generate_tokens
from rasteer.tasks import load_task

LLAMA_8B = transformers.LlamaConfig(
    vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=131072
)
CARDS = {"bf16": 22, "4bit": 12}


def build(kind: str):
    model = transformers.AutoModelForCausalLM.from_config(LLAMA_8B, dtype=torch.bfloat16)
    if kind == "4bit":
        from bitsandbytes.nn import Linear4bit

        for path, module in list(model.model.layers.named_modules()):
            if isinstance(module, torch.nn.Linear):
                sizes = module.in_features, module.out_features
                packed = Linear4bit(
                    *sizes, False, torch.bfloat16, compress_statistics=False, quant_type="nf4"
                )
                model.model.layers.set_submodule(path, packed.to("cpu"))
    return model.eval().requires_grad_(False)


def rows_of(tokens: int, shared: int, answer: int) -> list[dict]:
    def words(count: int) -> str:
        return "".join(f" w{rng.randrange(20, LLAMA_8B.vocab_size)}" for _ in range(count))

    rng = random.Random(0)
    prefix, splits = words(shared), ["train"] * 3 + ["dev"]
    return [
        {"prompt": prefix + words(tokens - shared - answer), "answer": words(answer), "split": split}
        for split in splits
    ]


def stages(runner: running.Runner, rows: list[dict]) -> dict[str, Callable[[], object]]:
    config = RepairConfig(steps=1)
    context = encode_inputs(runner, Sources(load_task(rows)), config).context()
    train, names = context.train, [runner.shape.name(at) for at in (0, runner.shape.size - 1)]
    return {
        "scoring": lambda: score(runner, train),
        "diagnosis": lambda: (context.diagnosis, describe(runner, train, names)),
        "gains' gradients": lambda: linearise(runner, train, torch.ones(runner.shape.size), "Fitting"),
        "adapt": lambda: Adapt(context, config).propose(train, False),
        "replies": lambda: generate_tokens(
            runner, [example.context for example in train], 2, stop_at_end=False
        ),
    }


def measure(kind: str, card: float, rows: list[dict]) -> None:
    def free_bytes(device: torch.device) -> int:
        return int(card * 1e9) - counter.live

    with (
        FakeTensors() as counter,
        mock.patch.object(running, "free_bytes", free_bytes),
        mock.patch.object(passes, "free_bytes", free_bytes),
        mock.patch.object(products, "_CPU_SLICE", products._GPU_SLICE),
        # Fake states are all zero, so no distance between them is defined.
        mock.patch.object(probes, "_distance", return_value=0.0),
        # Short guard passages are written in fewer steps, and still fill a batch.
        mock.patch.object(guard, "_length", return_value=3),
    ):
        model = build(kind)
        peaks, counter.peak = {"weights": counter.live}, 0
        runner = running.Runner(model, word_tokenizer(LLAMA_8B.vocab_size))
        runner.size_batches_for_gpu(free_bytes(runner.device))
        peaks["loading"] = counter.peak
        for name, work in stages(runner, rows).items():
            counter.peak = 0
            work()
            peaks[name] = counter.peak
    print(
        f"{kind}, of {card:g} GB:",
        ", ".join(f"{name} {peak / 1e9:.1f}" for name, peak in peaks.items()),
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--card", type=float, help="by default 22 for bf16, and 12 for 4bit")
    parser.add_argument("--tokens", type=int, default=4096, help="in a row, with its answer")
    parser.add_argument("--shared", type=int, default=0, help="of those, how many all rows begin with")
    parser.add_argument("--answer", type=int, default=1024, help="of those, how many are the answer")
    arguments = parser.parse_args()
    os.environ["RASTEER_CACHE_GB"] = "0"
    for kind in arguments.kinds:
        measure(
            kind, arguments.card or CARDS[kind], rows_of(arguments.tokens, arguments.shared, arguments.answer)
        )


if __name__ == "__main__":
    main()
