"""The chat tables of docs/results.md: `repair` with default options, beside LoRAs and few-shot prompts.

Accuracy is on test rows: the exact reply, and then the end of turn. KL is on the replies of chats.jsonl
and on wikitext.txt, on which nothing is fitted or tuned.
"""

import argparse
import json
import logging
import resource
import time
from pathlib import Path
from unittest.mock import patch

import torch
import transformers

import rasteer
from rasteer.baselines import guarded, unguarded
from rasteer.commands.compare.options import CompareConfig
from rasteer.commands.compare.stages import select_row
from rasteer.commands.repair.inputs import Sources, encode_inputs
from rasteer.commands.shared.opening import opened
from rasteer.config.baselines import BASELINES
from rasteer.measure.examples import encode_rows
from rasteer.measure.guard import Passage, text_passages
from rasteer.measure.kl import mean_kls
from rasteer.tasks import load_task

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = ("route-clinc", "route-clinc-50", "route-clinc-40", "tools-snips", "rewrite-disfl")
ROWS = ("repair", "lora", "lora-plain", "few-shot")


def rows_of(data: Path, task: str) -> list[dict]:
    """route-clinc-50 keeps the first 50 train rows. route-clinc-40 is 40 train rows alone, without splits."""
    name = task.removesuffix("-50").removesuffix("-40")
    rows = [json.loads(line) for line in (data / f"{name}.jsonl").read_text().splitlines()]
    train = [row for row in rows if row["split"] == "train"]
    if task.endswith("-40"):
        return [{"messages": row["messages"]} for row in train[:40]]
    return train[:50] + [row for row in rows if row["split"] != "train"] if task.endswith("-50") else rows


def chat_kl(runner, data: Path, change) -> float:
    # These replies are cut short, so no end of turn is due after them.
    rows = encode_rows(runner.encoder, load_task(data / "chats.jsonl").rows, "prefix")
    chats = [Passage(row.context + row.answer.tokens, len(row.context)) for row in rows]
    return mean_kls(runner, chats, [change])[0]


def human_kls(runner, data: Path, change) -> list[float]:
    prose = text_passages(runner.encoder, (data / "wikitext.txt").read_text().split("\n\n"))
    return [chat_kl(runner, data, change), mean_kls(runner, prose, [change])[0]]


def repair_cells(arguments: argparse.Namespace, task: str) -> list:
    output, started = arguments.save and arguments.save / task, time.process_time()
    result = rasteer.repair(
        arguments.model,
        rows_of(arguments.data, task),
        output=output,
        force=True,
        dtype=arguments.dtype,
        max_kl=arguments.max_kl,
    )
    seconds = time.process_time() - started
    if not result.repaired:
        return [result.message]
    with opened(arguments.model, CompareConfig(dtype=arguments.dtype)) as runner:
        kls = human_kls(runner, arguments.data, result.patch.change)
    setting = f"{result.options['method']}, {result.size['bytes']:,} bytes, {seconds:.0f} CPU s"
    return [result.before.accuracy, result.after.accuracy, result.kl, *kls, result.size["numbers"], setting]


def narrowed(rates: list[float] | None):
    """The baselines' settings, with only these learning rates to search."""
    if not rates:
        return BASELINES
    factors = tuple(round(rate / BASELINES.lora_learning_rate, 9) for rate in rates)
    return BASELINES.replace(plain_learning_rates=tuple(rates), chat_rate_factors=factors)


def baseline_cells(arguments: argparse.Namespace, task: str, row: str) -> list:
    config = CompareConfig(dtype=arguments.dtype)
    with opened(arguments.model, config) as runner:
        inputs = encode_inputs(runner, Sources(load_task(rows_of(arguments.data, task))), config)
        grids = narrowed(arguments.rates)
        with patch.object(guarded, "BASELINES", grids), patch.object(unguarded, "BASELINES", grids):
            selection, test = select_row(row, inputs), inputs.splits["test"]
        chosen = selection.chosen
        right = [outcome.correct(config.match) for outcome in inputs.context().score(chosen, test, "Scoring")]
        kls = (
            [selection.kl.kl, *human_kls(runner, arguments.data, chosen.change)] if selection.kl else [""] * 3
        )
    return [
        "",
        sum(right) / len(right),
        *kls,
        chosen.change.size,
        f"{chosen.label}; dev {chosen.accuracy(config.match):.0%}",
    ]


@torch.no_grad()
def by_plain_generate(folder: Path, rows: list[dict]) -> float:
    """The test accuracy of an exported checkpoint, by transformers alone."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    chats, right = [row["messages"] for row in rows if row["split"] == "test"], 0
    for start in range(0, len(chats), 25):
        batch_chats = chats[start : start + 25]
        inputs = tokenizer.apply_chat_template(
            [chat[:-1] for chat in batch_chats], add_generation_prompt=True, padding=True, return_tensors="pt"
        )
        wanted = [chat[-1]["content"] + tokenizer.eos_token for chat in batch_chats]
        room = max(len(tokenizer.encode(text)) for text in wanted) + 4
        written = model.generate(**inputs, max_new_tokens=room, do_sample=False)[
            :, inputs.input_ids.shape[1] :
        ]
        right += sum(map(str.startswith, tokenizer.batch_decode(written), wanted))
    return right / len(chats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=ROWS)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--dtype")
    parser.add_argument("--max-kl", type=float, default=CompareConfig().max_kl, help="the repair's budget")
    parser.add_argument("--rates", nargs="+", type=float, help="the only learning rates for a LoRA to try")
    parser.add_argument("--save", type=Path, help="keep each repair in this folder")
    parser.add_argument("--export", action="store_true", help="also judge each saved repair as a checkpoint")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("rasteer").setLevel(logging.INFO)
    print("| task | row | before | after | KL, guard | KL, chats | KL, WikiText | numbers | setting |")
    for task in arguments.tasks:
        for row in arguments.rows:
            cells = repair_cells(arguments, task) if row == "repair" else baseline_cells(arguments, task, row)
            print(
                "",
                task,
                row,
                *(f"{c:.3g}" if isinstance(c, float) else c for c in cells),
                "",
                sep=" | ",
                flush=True,
            )
        if arguments.export:
            folder = arguments.save / f"{task}-checkpoint"
            rasteer.export(arguments.save / task, "checkpoint", folder, force=True)
            print(
                f"{task}, by plain generate: {by_plain_generate(folder, rows_of(arguments.data, task)):.1%}"
            )
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GB")


if __name__ == "__main__":
    main()
