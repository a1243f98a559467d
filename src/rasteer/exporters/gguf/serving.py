"""What serves a GGUF export as it was measured: a command, a Modelfile, its chat template and its ends."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from rasteer.errors import RasteerError
from rasteer.exporters.chat import Chat
from rasteer.exporters.llama_cpp import lora_argument
from rasteer.exporters.plan import ExportPlan
from rasteer.model.loading.gguf_file import END_KEYS, TEMPLATE_KEY
from rasteer.storage import digest, write_files

_ON_BASE = "# FROM must name the unpatched model: a GGUF file, or its name in Ollama."
_GREEDY = (
    "# rasteer measures greedy replies, with no repetition penalty.",
    "PARAMETER temperature 0",
    "PARAMETER repeat_penalty 1",
)


def model_command(plan: ExportPlan) -> str:
    return shlex.join(["llama-server", "-m", str(plan.options.output)])


def adapter_command(plan: ExportPlan) -> str:
    """An adapter's file has no place for a template or an end of turn, so the command gives them."""
    base = str(plan.source.gguf or _base_file(plan))
    words = ["llama-server", "-m", base, "--lora", lora_argument(plan.options.output)]
    if template := _new_template(plan):
        words += ["--jinja", "--chat-template-file", str(_template_file(plan, template))]
    if ends := _adapter_ends(plan):
        words += ["--override-kv", ",".join(f"{key}=int:{token}" for key, token in ends.items())]
    return shlex.join(words)


def chat_metadata(plan: ExportPlan, metadata: Mapping[str, object]) -> dict[str, str | int]:
    """What a file's `metadata` needs, to be prompted and stopped as the patched model is."""
    chat, changes = plan.chat, dict[str, str | int]()
    if (template := _new_template(plan)) and metadata.get(TEMPLATE_KEY) != template:
        changes[TEMPLATE_KEY] = template
    if chat and not {chat.turn_end, *chat.new_stops} <= {None, *map(metadata.get, END_KEYS)}:
        changes.update(_ends(chat))
    return changes


def _new_template(plan: ExportPlan) -> str | None:
    return plan.chat.template if plan.chat and plan.chat.has_own_template else None


def _adapter_ends(plan: ExportPlan) -> dict[str, int]:
    chat = plan.chat
    return _ends(chat) if chat and (chat.has_own_template or chat.new_stops) else {}


def _ends(chat: Chat) -> dict[str, int]:
    """The tokenizer's end of text comes first, since a template may write it as `eos_token`."""
    tokens = sorted(chat.stops, key=lambda token: token != chat.tokenizer.eos_token_id)
    return dict(zip(END_KEYS, tokens, strict=False))


def adapter_cautions(plan: ExportPlan) -> tuple[str, ...]:
    sentences = list(cautions(plan))
    if _new_template(plan):
        sentences.append(
            "The model has its own chat template, which llama-server needs as --chat-template-file. Ollama "
            "would prompt it with the base's. For Ollama, use --format gguf, which holds the template."
        )
    if plan.chat and (tokens := plan.chat.new_tokens):
        sentences.append(
            f"The model has tokens that its base lacks, such as {tokens[0]!r}, and llama.cpp would split "
            "them into pieces. If prompts or replies hold them, use --format gguf."
        )
    return tuple(sentences)


def cautions(plan: ExportPlan) -> tuple[str, ...]:
    rope = getattr(plan.config, "rope_parameters", None) or {}
    if rope.get("short_factor") == rope.get("long_factor"):
        return ()
    limit = rope.get("original_max_position_embeddings")
    return (
        f"If its context is set above {limit} tokens, llama.cpp gives this model's long rotary factors to "
        f"short prompts too, which rasteer measures with the short ones. Serve it with --ctx-size {limit}, "
        "or measure it again with `rasteer evaluate URL`.",
    )


def write_model_files(plan: ExportPlan) -> None:
    _write_modelfile(plan, {"FROM": f"./{plan.options.output.name}"})


def write_adapter_files(plan: ExportPlan) -> None:
    if template := _new_template(plan):
        _write_beside(plan, _template_file(plan, template), template)
    output, source = plan.options.output, plan.source.gguf
    base = os.path.relpath(source, output.parent.resolve()) if source else _base_file(plan)
    stops = plan.chat.texts(plan.chat.stops) if plan.chat and _adapter_ends(plan) else []
    parameters = [f'PARAMETER stop "{stop}"' for stop in stops if stop.strip() and _is_quotable(stop)]
    _write_modelfile(plan, {"FROM": f"./{base}", "ADAPTER": f"./{output.name}"}, [_ON_BASE, *parameters])


def _template_file(plan: ExportPlan, template: str) -> Path:
    """Never a file that holds another template, which may be the user's."""
    output = plan.options.output
    file = output.with_name(f"{output.stem}.template.jinja")
    return file if _is_free_for(file, template) else file.with_suffix(f".{digest(template)[:8]}.jinja")


def _write_modelfile(plan: ExportPlan, paths: Mapping[str, str], further_lines: Sequence[str] = ()) -> None:
    """One that says anything else is the user's, or another export's, and stays."""
    output = plan.options.output
    if unfit := [path for path in paths.values() if not _is_quotable(path)]:
        plan.warn(
            f"No Modelfile was written for Ollama, which has no way to quote {unfit[0]!r}. "
            "Use names without quotes or control characters."
        )
        return
    lines = [*(f'{command} "{path}"' for command, path in paths.items()), *further_lines, *_GREEDY]
    text = "".join(f"{line}\n" for line in lines)
    files = [output.with_name("Modelfile"), output.with_name(f"{output.stem}.Modelfile")]
    if file := next((file for file in files if _is_free_for(file, text)), None):
        _write_beside(plan, file, text)
    else:
        taken = f"{files[0]} and {files[1].name}"
        plan.warn(f"No Modelfile was written for Ollama, since {taken} say something else.")


def _write_beside(plan: ExportPlan, file: Path, text: str) -> None:
    try:
        write_files(file.parent, {file.name: text})
    except OSError as error:
        raise RasteerError(
            f"{plan.options.output} was written, but not {file}: {error}. Export again with --force."
        ) from error
    plan.beside.append(file)


def _is_quotable(text: str) -> bool:
    """A Modelfile has no escapes: a quote before a newline ends a value, and control characters vanish."""
    return text.isprintable() and '"' not in text


def _is_free_for(file: Path, text: str) -> bool:
    return not os.path.lexists(file) or (file.is_file() and file.read_bytes() == text.encode())


def _base_file(plan: ExportPlan) -> str:
    """A likely name for the user's GGUF file of the unpatched model."""
    stem = re.sub(r"[^\w.-]+", "-", Path(plan.source.name).name) or "base"
    return f"{stem}-base.gguf" if f"{stem}.gguf" == plan.options.output.name else f"{stem}.gguf"
