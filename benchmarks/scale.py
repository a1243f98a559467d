"""Time and peak memory as rows, prompts and the vocabulary grow: docs/speed.md.

Each case runs in a process of its own, on a random-weight Llama with a made-up vocabulary.
`--cases llama-7b` needs a GPU, and runs in bf16.
"""

import argparse
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from functools import partial

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import rasteer
import rasteer.commands.repair.stages  # Imported here, so that no timing includes it.

SMALL = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
# Rows, tokens in a prompt, vocabulary, and the model's shape.
CASES = {
    "1000-rows": (1000, 16, 8000, SMALL),
    "10000-rows": (10000, 16, 8000, SMALL),
    "2000-tokens": (40, 2000, 8000, SMALL),
    "150000-words": (1000, 16, 150000, SMALL),
    "llama-7b": (2600, 13, 32000, {}),
}
# Without cross-validation, every case fits once.
COMMANDS = {
    "diagnose": partial(rasteer.diagnose, lens_only=True),
    "fit": partial(rasteer.repair, method="fit", cross_validate_below=0),
    "adapt": partial(rasteer.repair, method="adapt", cross_validate_below=0),
}


def word_tokenizer(vocabulary: int):
    backend = Tokenizer(
        models.WordLevel({f"w{n}" if n != 2 else "<end>": n for n in range(vocabulary)}, unk_token="w3")
    )
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")


def build(case: str):
    count, length, vocabulary, shape = CASES[case]
    tokenizer = word_tokenizer(vocabulary)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=vocabulary, **shape)
    with torch.device("cpu" if shape else "cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32 if shape else torch.bfloat16
        )
    rng = random.Random(0)
    rows = []
    for n in range(count):
        words = [rng.randrange(20, vocabulary) for _ in range(length - 1)]
        # The last word decides the answer, so that even a random model can be repaired.
        answer, wrong = (f" w{10 + (n + turn) % 2}" for turn in (0, 1))
        prompt = " ".join(f"w{word}" for word in (*words, 4 + n % 2))
        rows.append({"prompt": prompt, "answer": answer, "distractors": [wrong]})
    return model.eval(), tokenizer, rows


@torch.no_grad()
def forward_pass(model, tokenizer, rows: list[dict]) -> None:
    tokens = torch.tensor([tokenizer.encode(row["prompt"]) for row in rows], device=model.device)
    for batch in tokens.split(max(1, 1024 // tokens.shape[1])):
        model.base_model(input_ids=batch, use_cache=False)[0].cpu()


def peak_megabytes(model) -> float:
    if model.device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def measure(case: str, commands: list[str]) -> None:
    model, tokenizer, rows = build(case)
    cells = [case, f"{sum(w.numel() * w.element_size() for w in model.parameters()) / 1e6:.0f}"]
    work = [
        lambda *_, **__: forward_pass(model, tokenizer, rows),
        *(COMMANDS[name] for name in commands),
    ]
    for function in work:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["RASTEER_CACHE"] = cache
            started = time.perf_counter()
            function(model, rows, tokenizer=tokenizer)
            cells.append(f"{time.perf_counter() - started:.1f} s, {peak_megabytes(model):.0f} MB")
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[:-1])
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        measure(arguments.cases[0], arguments.commands)
        return
    columns = ["case", "weights, MB", "forward pass over all rows", *arguments.commands]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
    for case in arguments.cases:
        subprocess.run(
            [sys.executable, __file__, "--child", "--cases", case, "--commands", *arguments.commands],
            check=True,
        )


if __name__ == "__main__":
    main()
