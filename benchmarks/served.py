"""A chat repair's accuracy where it is served: a gguf-lora on a quantised base, in llama-server.

    python benchmarks/served.py REPAIR_FOLDER TASK [--types Q8_0 Q4_K_M] [--base] [--llama-cpp DIR]

Prints a line of JSON for the repair's own figure, and one for each type, from `evaluate URL` on the
same rows. The server runs on loopback, with one thread.
"""

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from quantised_survival import llama_server

import rasteer
from rasteer.exporters.llama_cpp import LlamaCpp, find_llama_cpp
from rasteer.exporters.source import find_source
from rasteer.results.evaluation import Evaluation

SLOTS = 4
CONTEXT = 1024
# What decides a task's rows, their splits, and what is right.
TASK_OPTIONS = ("match", "seed", "chat", "column")


@contextmanager
def served(tools: LlamaCpp, model: Path, adapter: Path | None) -> Iterator[str]:
    flags = {"--threads": 1, "-np": SLOTS, "-c": SLOTS * CONTEXT} | ({"--lora": adapter} if adapter else {})
    with llama_server(tools, model, flags) as url:
        yield f"{url}/v1"


def show(runtime: str, model: str, result: Evaluation) -> None:
    figures = {name: getattr(result, name) for name in ("accuracy", "interval", "rows", "failed", "failures")}
    print(json.dumps({"runtime": runtime, "model": model, **figures}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("repair")
    parser.add_argument("task")
    parser.add_argument("--types", nargs="+", default=["Q8_0", "Q4_K_M"])
    parser.add_argument("--base", action="store_true", help="Score each file without the adapter too.")
    parser.add_argument("--llama-cpp")
    arguments = parser.parse_args()
    repair, tools = rasteer.load(arguments.repair), find_llama_cpp(arguments.llama_cpp)
    if not getattr(repair, "patch", None):
        raise SystemExit(f"{arguments.repair} holds no patch.")
    options = {name: repair.options.get(name) for name in TASK_OPTIONS} | {"split": repair.after.split}
    show("transformers", "base", repair.before)
    show("transformers", "repaired", repair.after)
    with TemporaryDirectory() as scratch:
        plain, quantised, adapter = (Path(scratch, f"{name}.gguf") for name in ("plain", "base", "repair"))
        source = find_source(repair.patch.model["name"], repair.patch.model.get("revision"))
        tools.convert(source.folder, plain, "F32", "base")
        size = rasteer.export(repair.patch, "gguf-lora", adapter, verify=False).size
        print(json.dumps({"adapter_bytes": size}), flush=True)
        for kind in arguments.types:
            tools.quantise(plain, quantised, kind)
            for name in ("base", "repaired") if arguments.base else ("repaired",):
                with served(tools, quantised, adapter if name == "repaired" else None) as url:
                    result = rasteer.evaluate(url, arguments.task, concurrency=SLOTS, timeout=600, **options)
                show(f"llama-server {kind}", name, result)


if __name__ == "__main__":
    main()
