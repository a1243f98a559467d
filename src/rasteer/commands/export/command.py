"""`export`: write a patch in a form that runs without rasteer."""

import os
from collections.abc import Collection
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from rasteer.commands.export.card import card_section, ship_of
from rasteer.commands.export.options import ExportConfig
from rasteer.commands.export.result import ExportResult
from rasteer.commands.shared.interface import command
from rasteer.commands.shared.opening import full_name
from rasteer.errors import InputError
from rasteer.exporters import destination
from rasteer.exporters.formats import FORMATS, GGUF_FORMATS
from rasteer.exporters.llama_cpp import tools_for
from rasteer.exporters.options import DTYPES, Options, Verification, Written
from rasteer.exporters.record import extend_card, publishable, save_patch
from rasteer.model.loading.gguf_file import is_gguf
from rasteer.patches.patch import Patch, as_patch
from rasteer.storage import expanded

if TYPE_CHECKING:
    from rasteer.exporters.plan import ExportPlan

_NOT_ASKED = Verification(False, "verification was turned off.")


@command
def export(
    patch: Patch | str | os.PathLike, format: str, output: str | os.PathLike, config: ExportConfig
) -> ExportResult:
    """Write a patch as a checkpoint, an adapter or a GGUF file that runs without rasteer.

    `model` may also be a loaded model, and `tokenizer` is then saved in place of the model's own.
    """
    _check_choice("format", format, FORMATS)
    target = expanded(output)
    patch = _read_patch(patch, format, target)
    model, tokenizer = config.model if isinstance(config.model, tuple) else (config.model, config.tokenizer)
    model = patch.model["name"] if model is None else model
    destination.check_apart(target, destination.known_homes(model), "the source model")
    destination.check_free(target, format in GGUF_FORMATS, config.force)
    model = full_name(model) if isinstance(model, str | os.PathLike) else model
    options = _options(format, target, model, config)

    from rasteer.exporters.plan import make_plan
    from rasteer.exporters.sources.unpacking import adapter_tokenizer, source_for
    from rasteer.exporters.verifying import verify

    with destination.scratch_beside(target) as scratch:
        source = source_for(model, patch, format, options, scratch)
        if tokenizer is None:
            tokenizer = adapter_tokenizer(source, options.trust_remote_code)
        plan = make_plan(publishable(patch), source, options, scratch, tokenizer)
        draft = scratch / "draft"
        written = resolve_name(FORMATS[format])(plan, draft)
        verification = verify(plan, written) if config.verify else _NOT_ASKED
        for caution in written.cautions:
            plan.warn(caution)
        if draft.is_dir():
            copy = save_patch(draft, plan.patch) if written.needs_patch else None
            extend_card(draft, card_section(plan.patch, copy, written.cautions, plan.caveats))
        for file, renamed in destination.publish(draft, target, config.force).items():
            plan.warn(f"{file} was not as an export wrote it, so it is kept as {renamed.name}.")
    if written.write_beside:
        written.write_beside()
    return _result(format, patch, plan, written, verification)


def _result(
    format: str, patch: Patch, plan: "ExportPlan", written: Written, verification: Verification
) -> ExportResult:
    adapter = plan.source.adapter
    return ExportResult(
        format=format,
        path=plan.options.output,
        size=destination.size_of(plan.options.output),
        model=plan.name,
        patch_id=plan.patch.id,
        description=written.description + (f"; it holds {adapter.folder} too" if adapter else ""),
        dtype=written.dtype,
        verified=verification.verified,
        verification=verification.account,
        largest_logit_difference=verification.largest_logit_difference,
        largest_logit_change=verification.largest_logit_change,
        usage=written.usage,
        rank=written.rank,
        notes=plan.notes,
        warnings=patch.warnings,
        template=patch.template or {},
        beside=plan.beside,
        ship=ship_of(patch, plan.caveats),
        caveats=plan.caveats,
        cautions=list(written.cautions),
        approximate=verification.is_approximate,
    )


def _read_patch(given: Patch | str | os.PathLike, format: str, output: Path) -> Patch:
    patch, where = as_patch(given), "The patch" if isinstance(given, Patch) else str(given)
    if not patch.change:
        raise InputError(f"{where} changes nothing: it has no gain other than 1.")
    if patch.update and format == "ia3":
        raise InputError(f"{where} has a low-rank update, which {format} cannot hold. Use --format lora.")
    if not isinstance(given, Patch):
        file = expanded(given)
        destination.check_apart(output, [file / "patch.json" if file.is_dir() else file], "the patch")
    return patch


def _check_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"--{name} must be one of {', '.join(choices)}, not {value!r}.")


def _options(format: str, output: Path, model: object, config: ExportConfig) -> Options:
    dtype = None if config.dtype in (None, "auto") else str(config.dtype).removeprefix("torch.")
    if dtype is not None:
        _check_choice("dtype", dtype, DTYPES)
    if config.gguf_type and format != "gguf":
        raise InputError(f"A GGUF type applies to the format gguf, not to {format}. Use --dtype.")
    gguf_type = config.gguf_type.upper() if config.gguf_type else None
    from_gguf = isinstance(model, str) and is_gguf(model)
    tools = tools_for(format, from_gguf, config.llama_cpp, gguf_type)
    device = None if config.device in (None, "auto") else str(config.device)
    return Options(output, dtype, gguf_type, tools, config.trust_remote_code, device)
