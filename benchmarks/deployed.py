"""A deployed model's bugs: `repair` with default options, from a few failures and a log without answers.

Fixed is the share of BUG-unseen.jsonl's wrong rows that become right. Broken is the share of the same job's
right rows in regular.jsonl that go wrong, and "other" is that of the other job. "Reported" is the share of
held-out replies that rasteer says change under the job's system prompt, and "true" is that on regular.jsonl.
CPU seconds are of whatever the cache lacked; --speed starts from an empty one.
"""

import argparse
import copy
import json
import os
import tempfile
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import mean
from unittest.mock import patch

import torch
from chats import chat_kl

import rasteer
from rasteer.baselines.unguarded import LoraReplay
from rasteer.commands.opening import opened
from rasteer.commands.preparing import read_sample
from rasteer.config.commands import CompareConfig
from rasteer.config.traffic import TRAFFIC
from rasteer.measure.accuracy import score_change
from rasteer.measure.examples import encode_rows
from rasteer.measure.guard import answer_passage, reply_passage
from rasteer.measure.replies import greedy_replies
from rasteer.measure.traffic.changes import departs
from rasteer.measure.traffic.prompts import instructions
from rasteer.model.loading.pretrained import load_model, load_tokenizer
from rasteer.patches.change import Change
from rasteer.pipeline.inputs import Sources, encode_inputs
from rasteer.results.repair import Repair
from rasteer.tasks import load_task

BUGS = ("rewards", "second-thoughts", "no-tool", "missing-argument")
SHARES = ("fixed", "broken", "other", "reported", "true")
BATCH = 16


def read_lines(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def share(flags: list[bool]) -> float | None:
    return sum(flags) / len(flags) if flags else None


@contextmanager
def empty_cache():
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, RASTEER_CACHE=folder):
        yield


def generate_replies(model, tokenizer, chats: list[list[dict]], room: int) -> list[tuple[str, bool]]:
    """By transformers alone, in batches: each greedy reply, and whether it ended."""
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    ends, replies = torch.tensor(model.generation_config.eos_token_id), []
    for start in range(0, len(chats), BATCH):
        texts = tokenizer.apply_chat_template(
            chats[start : start + BATCH], add_generation_prompt=True, tokenize=False
        )
        inputs = tokenizer(
            texts, add_special_tokens=False, padding=True, padding_side="left", return_tensors="pt"
        ).to(model.device)
        written = model.generate(
            input_ids=inputs.input_ids,
            attention_mask=inputs.attention_mask,
            max_new_tokens=room,
            do_sample=False,
        )
        for tokens in written[:, inputs.input_ids.shape[1] :].cpu():
            length = int((torch.isin(tokens, ends).cumsum(0) == 0).sum())
            replies.append((tokenizer.decode(tokens[:length]), length < len(tokens)))
    return replies


def generate_seconds(model, chats: list[list[dict]], room: int, batches: int | None) -> tuple[float, str]:
    """The CPU seconds that `generate` takes for these chats, and a note if only some were timed."""
    timed, started = chats[: batches and batches * BATCH], time.process_time()
    generate_replies(*model, timed, room)
    seconds = (time.process_time() - started) * len(chats) / len(timed)
    return seconds, f" (scaled from the first {len(timed)} of {len(chats)})" * (len(timed) < len(chats))


def effects(runner, arguments, bug: str, change, with_kl: bool = True) -> dict:
    unseen, regular = (
        encode_rows(runner.encoder, load_task(arguments.deployed / name).rows)
        for name in (f"{bug}-unseen.jsonl", "regular.jsonl")
    )

    def right(rows, change) -> list[bool]:
        return [outcome.correct("text") for outcome in score_change(runner, rows, change, "Scoring")]

    wrong = [row for row, is_right in zip(unseen, right(unseen, Change()), strict=True) if not is_right]
    was_right = dict(zip(map(id, regular), right(regular, Change()), strict=True))
    # A right reply is the answer, so only the wrong ones need writing.
    missed = [row for row in regular if not was_right[id(row)]]
    written = greedy_replies(runner, Change(), [row.context for row in missed], TRAFFIC.reply_tokens)
    replies = {id(row): answer_passage(row) for row in regular} | {
        id(row): reply_passage(runner.encoder, row.context, reply.tokens, reply.ended)
        for row, reply in zip(missed, written, strict=True)
    }
    moved = list(zip(regular, departs(runner, list(replies.values()), change), strict=True))
    # A reply that leaves the answer's tokens may still spell the answer.
    doubtful = [row for row, has_moved in moved if has_moved and was_right[id(row)]]
    respelt = {id(row) for row, is_right in zip(doubtful, right(doubtful, change), strict=True) if is_right}
    job, same, other = instructions(unseen[0].row.prompt), [], []
    for row, has_moved in moved:
        rows = same if instructions(row.row.prompt) == job else other
        rows.append((was_right[id(row)], has_moved and id(row) not in respelt))
    return {
        "fixed": share(right(wrong, change)),
        "broken": share([changed for is_right, changed in same if is_right]),
        "other": share([changed for is_right, changed in other if is_right]),
        "true": share([changed for _, changed in same]),
        "kl": chat_kl(runner, arguments.data, change) if with_kl else None,
    }


def repaired(model, arguments, rows: list[dict], seed: int) -> tuple[Repair, float]:
    started = time.process_time()
    result = rasteer.repair(model, rows, traffic=arguments.deployed / "traffic.jsonl", seed=seed)
    return result, time.process_time() - started


def corrected(arguments, review: str) -> list[dict]:
    """Plays the user who corrects the first rows of review.jsonl."""

    def asked(row: dict) -> tuple[str, ...]:
        return tuple(turn["content"] for turn in row["messages"][:-1])

    answers = {asked(row): row for row in read_lines(arguments.deployed / "traffic-answers.jsonl")}
    return [answers[asked(json.loads(line))] for line in review.splitlines()[: arguments.reviewed]]


def record(arguments, run: dict) -> None:
    print(" | ".join(f"{name} {cell(name, value)}" for name, value in run.items()), flush=True)
    with arguments.results.open("a") as file:
        file.write(json.dumps(run) + "\n")


def cell(name: str, value) -> str:
    if isinstance(value, list):
        return " to ".join(f"{end:.1%}" for end in value)
    if isinstance(value, float):
        return f"{value:.1%}" if name in SHARES else f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)


def record_repair(model, arguments, run: dict, result: Repair, seconds: float) -> None:
    run = run | {"ship": result.ship, "reasons": ",".join(reason["kind"] for reason in result.reasons)}
    if result.patch:
        with opened(model, CompareConfig()) as runner:
            run |= effects(runner, arguments, run["bug"], result.patch.change)
    else:
        run |= {"fixed": 0.0, "broken": 0.0, "other": 0.0}
    if job := next((one for one in (result.traffic or {}).get("systems", ()) if one["in_task"]), None):
        run |= {"reported": job["changed"] / job["rows"], "interval": list(job["interval"])}
    record(arguments, run | {"seconds": seconds})


def run_rival(model, arguments, run: dict, rows: list[dict]) -> None:
    config, task = CompareConfig(seed=run["seed"]), load_task(rows, seed=run["seed"])
    sample = read_sample(config.replace(traffic=arguments.deployed / "traffic.jsonl"), task.rows)
    with opened(model, config) as runner:
        started = time.process_time()
        context = encode_inputs(runner, Sources(task, sample=sample), config).context()
        best, *others = LoraReplay(context, config).search(context.train)
        seconds = time.process_time() - started
        figures = effects(runner, arguments, run["bug"], best.change)
        record(
            arguments, run | {"row": "lora-replay", "setting": best.label} | figures | {"seconds": seconds}
        )
        for other in others if arguments.all_settings else ():
            figures = effects(runner, arguments, run["bug"], other.change, with_kl=False)
            record(arguments, run | {"row": f"not chosen: {other.label}"} | figures)


def run_bug(model, arguments, bug: str, seed: int) -> None:
    rows = read_lines(arguments.deployed / f"{bug}.jsonl")[: arguments.failures]
    run = {"bug": bug, "failures": len(rows), "reviewed": 0, "row": "repair", "seed": seed}
    if not arguments.only_rival:
        with empty_cache() if arguments.speed else nullcontext():
            result, seconds = repaired(model, arguments, rows, seed)
        record_repair(model, arguments, run, result, seconds)
        if arguments.speed:
            chats = [row["messages"] for row in read_lines(arguments.deployed / "traffic.jsonl")]
            plain, note = generate_seconds(model, chats, TRAFFIC.reply_tokens, arguments.timed_batches)
            print(f"repair {seconds:.0f} CPU s, generate {plain:.0f}{note}: {seconds / plain:.2f} times")
        if arguments.reviewed:
            added = corrected(arguments, result.review)
            rows, run = rows + added, run | {"reviewed": len(added)}
            record_repair(model, arguments, run, *repaired(model, arguments, rows, seed))
    if arguments.rival or arguments.only_rival:
        run_rival(model, arguments, run, rows)


def print_summary(file: Path) -> None:
    """Means over seeds. Of two runs with one seed, the later counts."""
    keys, figures, groups = ("bug", "failures", "reviewed", "row"), (*SHARES, "kl", "seconds"), {}
    for run in read_lines(file):
        groups.setdefault(tuple(run[key] for key in keys), {})[run["seed"]] = run
    headers = [*keys, "seeds", *figures, "true within interval", "ship"]
    print("", *headers, "", sep=" | ")
    print("|---" * len(headers) + "|")
    for key, by_seed in sorted(groups.items()):
        runs = list(by_seed.values())
        values = {name: [run[name] for run in runs if run.get(name) is not None] for name in figures}
        means = [cell(name, mean(some) if some else None) for name, some in values.items()]
        within = [
            r["interval"][0] <= r["true"] <= r["interval"][1] for r in runs if {"interval", "true"} <= set(r)
        ]
        ships = ", ".join(run["ship"] for run in runs if "ship" in run)
        print("", *key, len(runs), *means, f"{sum(within)} of {len(within)}", ships, "", sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("deployed", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", help="by default DEPLOYED/adapter")
    parser.add_argument("--bugs", nargs="+", default=BUGS)
    parser.add_argument("--seeds", nargs="+", type=int, default=(0, 1, 2))
    parser.add_argument("--failures", type=int, help="use only the first so many")
    parser.add_argument("--reviewed", type=int, help="correct so many rows of review.jsonl, and repair again")
    parser.add_argument("--rival", action="store_true", help="also lora-replay")
    parser.add_argument("--all-settings", action="store_true", help="score each setting that the rival tries")
    parser.add_argument("--only-rival", action="store_true", help="lora-replay, without the repair")
    parser.add_argument("--speed", action="store_true", help="time the repair beside transformers' generate")
    parser.add_argument("--timed-batches", type=int, help="time so many batches of generate, and scale")
    parser.add_argument("--results", type=Path, default="deployed.jsonl", help="each run is appended here")
    parser.add_argument("--summary", action="store_true", help="only print the means of --results")
    arguments = parser.parse_args()
    if arguments.summary:
        return print_summary(arguments.results)
    name = arguments.model or str(arguments.deployed / "adapter")
    model = load_model(name, dtype="float32"), load_tokenizer(name)
    for seed in arguments.seeds:
        for bug in arguments.bugs:
            run_bug(model, arguments, bug, seed)


if __name__ == "__main__":
    main()
