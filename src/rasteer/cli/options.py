"""How each parameter of the commands' functions is typed at the command line."""

from typing import Annotated, Any, Literal

from typer import Argument, Option


def _option(kind: Any, help: str, *names: str, **more: Any) -> Any:
    return Annotated[kind, Option(*names, help=help, **more)]


def _flag(name: str, help: str) -> Any:
    return _option(bool, help, name)


def _argument(name: str, help: str) -> Any:
    return Annotated[str, Argument(metavar=name, help=help)]


_RULES = "brackets, json, python, regex:PATTERN or module:function"

ARGUMENTS = {
    "model": _argument("MODEL", "A Hugging Face hub id, or a folder."),
    "task": _argument("TASK", "A file of rows, or a built-in: parens, arithmetic, code-closers, tickets."),
    "prompt": _argument("PROMPT", "Raw text."),
    "prompts": _argument("PROMPTS", "A file of prompts: rows without answers, or one prompt a line."),
    "patch": _argument("PATCH", "A patch.json, or the folder that holds it."),
}

MODEL_OPTIONS = {
    "bos": None,
    "device": None,
    "dtype": None,
    "quantize": None,
    "trust_remote_code": False,
    "batch_tokens": None,
}

OPTIONS = {
    "output": _option(
        str | None,
        "The folder to write; by default a new one in rasteer-runs.",
        "--output",
        "-o",
        metavar="DIR",
    ),
    "force": _flag("--force", "Replace what is already there."),
    "json": _flag("--json", "Print the result as JSON."),
    "model": _option(
        str | None, "The model to use, in place of the one that the patch names.", "--model", metavar="MODEL"
    ),
    "patch": _option(str | None, "Steer the model with this patch.", "--patch", metavar="PATCH"),
    "seed": _option(int, "Seeds the split and all sampling.", min=0),
    "match": _option(
        Literal["text", "tokens", "prefix", "json"],
        "Correct means the answer's text, its tokens, a reply that starts with it, or an equal value.",
    ),
    "split": _option(Literal["test", "dev", "train", "all"], "The rows to score."),
    "column": _option(
        list[str] | None,
        "Read a field from a column of another name. Repeat it for more.",
        metavar="FIELD=NAME",
    ),
    "source_folder": _option(
        str | None, "code-closers: mine this Python code, not the standard library.", metavar="DIR"
    ),
    "components": _option(
        Literal["heads", "neurons", "both"] | None,
        "What to scale: by default both for fit, and heads for rank.",
    ),
    # Loading
    "bos": _option(bool | None, "Force one BOS token. A patch remembers its own setting.", "--bos/--no-bos"),
    "device": _option(str | None, "auto (every GPU, or else the CPU), cpu, cuda:0, mps ...", metavar="NAME"),
    "dtype": _option(
        str | None,
        "float32, bfloat16 or float16. By default float32 on a CPU, else the checkpoint's.",
        metavar="NAME",
    ),
    "quantize": _option(str | None, "Load in 4bit or 8bit, with bitsandbytes.", metavar="BITS"),
    "trust_remote_code": _flag("--trust-remote-code", "Run code that comes with the model."),
    "batch_tokens": _option(int | None, "Tokens in a batch; by default chosen to suit the device."),
    # Repairing
    "method": _option(Literal["auto", "fit", "rank", "adapt"], "How to repair."),
    "rank": _option(int, "adapt: the largest rank."),
    "max_kl": _option(float, "The most KL divergence allowed on other text, in nats a token."),
    "keep": _option(str | None, "Plain text or task rows that must stay as they are.", metavar="FILE"),
    "size": _option(int, "fit: the most gains in the patch."),
    "steps": _option(
        int | None, "fit: steps, each on 32 rows; by default 12 to 24, by the size of the task."
    ),
    "margin": _option(
        float | None, "fit: the right token's lead, in logits; 0.6, or more for few or varied rows."
    ),
    "max_gain": _option(float, "fit: the largest gain."),
    "guard_tokens": _option(int, "Tokens of the model's own text on which harm is weighed."),
    "k": _option(list[int] | None, "rank: a number of components to try. Repeat it for more.", "--k"),
    "gain": _option(list[float] | None, "rank: a gain to try. Repeat it for more."),
    "min_error_drop": _option(float, "The share of dev errors that a repair must remove."),
    "alpha": _option(float, "The significance level of the verdict."),
    "cross_validate_below": _option(
        int, "Cross-validate the verdict with fewer train and dev rows than this."
    ),
    # Diagnosing
    "top": _option(int, "How many components to list; 0 lists all."),
    "metric": _option(Literal["f1", "precision", "recall"], "What ranks components of equal generality."),
    "accuracy_threshold": _option(float, "The accuracy at which a group counts towards generality."),
    "promotion_threshold": _option(float, "The share of the top lens logit at which a token is promoted."),
    "near_top_only": _flag(
        "--near-top-only", "Count only neurons with an answer in their top or bottom 50 tokens."
    ),
    # Explaining and generating
    "answer": _option(str, "The right continuation. A leading space is part of it.", metavar="TEXT"),
    "against": _option(
        str | None, "A wrong answer to set it against; by default the model's own.", metavar="TEXT"
    ),
    "chat": _flag("--chat", "Send the prompt as a user turn, through the chat template."),
    "system": _option(str | None, "A system prompt, with --chat.", metavar="TEXT"),
    "max_new_tokens": _option(int | None, "The most tokens to generate."),
    "only_if_invalid": _option(
        str | None, f"Use the patch only if the plain output fails: {_RULES}.", metavar="RULE"
    ),
    # Harvesting
    "validate": _option(str, f"What a good output is: {_RULES}.", metavar="RULE"),
    "samples": _option(int, "Samples to draw for a failing prompt, in search of a passing output."),
    "temperature": _option(float, "The temperature of those samples."),
    # Comparing and checking
    "rows": _option(
        list[str] | None,
        "Rows of the table, repeated or with commas; by default all.",
        "--rows",
        "--row",
        metavar="NAME",
    ),
    "text": _option(str | None, "Measure KL on this text too.", metavar="FILE"),
    "benchmark": _option(
        list[str] | None,
        "humaneval, an lm-eval task, or an lm-eval task file. Repeat it for more.",
        metavar="NAME",
    ),
    "limit": _option(int | None, "The most problems from each benchmark."),
    "allow_code_execution": _flag(
        "--allow-code-execution", "Consent to running the code that the model writes."
    ),
    "no_sandbox": _flag(
        "--no-sandbox", "Run that code even without bubblewrap, with all your rights and no isolation."
    ),
    "time_limit": _option(float, "Seconds for each generated program."),
    "memory_limit": _option(int, "Megabytes for each generated program."),
    # Exporting
    "format": _option(Literal["checkpoint", "ia3", "lora", "gguf", "gguf-lora"], "What to write."),
    "verify": _option(bool, "Reload the export in a fresh process, and compare its logits."),
    "gguf_type": _option(
        str | None, "gguf: the tensor type, such as f16, bf16, q8_0 or q4_k_m.", metavar="TYPE"
    ),
    "llama_cpp": _option(str | None, "gguf: the folder of llama.cpp.", metavar="DIR"),
}

OVERRIDES = {
    ("harvest", "output"): _option(str, "The JSONL file to write.", "--output", "-o", metavar="FILE"),
    ("export", "output"): _option(str, "The folder or file to write.", "--output", "-o", metavar="PATH"),
    ("export", "dtype"): _option(str | None, "The dtype to write; by default the source's.", metavar="NAME"),
    ("diagnose", "components"): _option(Literal["heads", "neurons", "both"], "What to score."),
    ("explain", "top"): _option(int, "How many components to list on each side; 0 lists all."),
    ("preview", "rows"): _option(int, "How many rows to show; 0 shows all."),
    ("compare", "steps"): _option(int | None, "Training steps for LoRA and IA3."),
    ("check", "text"): _option(str | None, "Measure KL and perplexity on this text.", metavar="FILE"),
}
