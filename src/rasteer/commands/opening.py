"""What every command does first: check its options, and get the model ready."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypedDict, TypeVar

from rasteer.config import shared
from rasteer.errors import InputError, log
from rasteer.patches.patch import Patch

if TYPE_CHECKING:
    from rasteer.model.runner import Runner

P = ParamSpec("P")
R = TypeVar("R")


class ModelOptions(TypedDict, total=False):
    """Keyword arguments of every command that runs a model.

    tokenizer: goes with a loaded model; by default the one saved beside it.
    bos: force one BOS token; by default as the patch says, or else off.
    device, dtype, quantize, trust_remote_code: how a hub id or folder is loaded.
    batch_tokens: tokens in a batch; by default chosen to suit the device.
    """

    tokenizer: Any
    bos: bool | None
    device: str | None
    dtype: Any
    quantize: str | int | None
    trust_remote_code: bool
    batch_tokens: int | None


def plain_numbers(function: Callable[P, R]) -> Callable[P, R]:
    """Let options be NumPy values and ranges, which neither JSON nor `random` accepts."""

    def plain(value: Any) -> Any:
        if isinstance(value, range) or type(value) in (list, tuple):
            return [plain(item) for item in value]
        return value.tolist() if type(value).__module__ == "numpy" else value

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        kwargs.update({name: plain(value) for name, value in kwargs.items() if name != "model"})
        return function(*args, **kwargs)

    return wrapper


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"--{name} must be one of {', '.join(choices)}, not {value!r}.")


def check_range(name: str, value: float, low: float, high: float = float("inf")) -> None:
    if not low <= value <= high or value == float("inf"):
        bounds = f"at least {low:g}" if high == float("inf") else f"from {low:g} to {high:g}"
        raise InputError(f"--{name.replace('_', '-')} must be {bounds}, not {value}.")


def check_grid(k: Sequence[int] | None, gain: Sequence[float] | None) -> None:
    for size in k or ():
        check_range("k", size, 1)
    for value in gain or ():
        check_range("gain", value, 0, 100)
    if gain and set(gain) == {1}:
        raise InputError("A gain of 1 changes nothing. Give another.")


@contextmanager
def opened(model: Any, options: ModelOptions, patch: Patch | None = None) -> Iterator["Runner"]:
    """`model` is a hub id, a folder, a loaded model, or a (model, tokenizer) pair.

    `patch` is checked against the model and sets the default of `bos`, but is not applied.
    """
    if unknown := set(options) - set(ModelOptions.__annotations__):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if (batch_tokens := options.get("batch_tokens")) is not None:
        check_range("batch_tokens", batch_tokens, 1)
    import torch

    from rasteer.model.kernels import quickened
    from rasteer.model.loading import cached_revision
    from rasteer.model.parts import frozen
    from rasteer.model.runner import Runner

    # Gradients are needed even when the caller works in inference mode.
    with torch.inference_mode(False):
        name, loaded, tokenizer = _resolve(model, options, patch)
        if patch:
            with patch.applied(loaded):
                pass
        bos = options.get("bos")
        with frozen(loaded), quickened(loaded):
            runner = Runner(
                loaded,
                tokenizer,
                name,
                bool(patch and patch.bos) if bos is None else bos,
                batch_tokens,
                patch.template if patch else None,
            )
            if isinstance(model, str):
                runner.revision = cached_revision(name)
            if runner.anatomy.skipped:
                log.warning("%s", _coverage(runner))
            yield runner


def open_model(model: Any, config: "shared.ModelOptions", patch: Patch | None = None) -> Any:
    return opened(model, dict(shared.ModelOptions.of(config)), patch)  # type: ignore[arg-type]


def _coverage(runner: "Runner") -> str:
    heads, neurons = sum(runner.shape.heads), sum(runner.shape.neurons)
    covered = (
        f"Covered: {heads:,} heads and {neurons:,} neurons" if neurons else f"Covered: {heads:,} heads only"
    )
    skipped = "; ".join(runner.anatomy.skipped)
    return f"{covered}. Not covered, as neither plain attention nor a plain MLP: {skipped}."


def _resolve(model: Any, options: ModelOptions, patch: Patch | None) -> tuple[str, Any, Any]:
    from rasteer.model.loading import load_model, load_tokenizer

    tokenizer = options.get("tokenizer")
    if isinstance(model, tuple):
        model, tokenizer = model
    trust = options.get("trust_remote_code", False)
    revision = None
    if isinstance(model, str | os.PathLike):
        # A folder is recorded in full, so that the patch finds it from anywhere.
        name = str(Path(model).resolve()) if str(model) and Path(model).is_dir() else str(model)
        if patch and patch.model["name"] == name and not Path(name).is_dir():
            revision = patch.model.get("revision")
        placement: Any = {key: options.get(key) for key in ("device", "dtype", "quantize")}
        model = load_model(name, revision=revision, trust_remote_code=trust, **placement)
    elif not hasattr(model, "config"):
        raise InputError(f"The model must be a hub id, a folder or a transformers model, not {model!r:.60}.")
    elif any(options.get(key) not in (None, "auto") for key in ("device", "dtype", "quantize")):
        raise InputError("device, dtype and quantize apply to loading; this model is loaded already.")
    else:
        name = model.name_or_path
    if tokenizer is None:
        if not name:
            raise InputError("This model was not loaded from a hub id or folder, so pass tokenizer= as well.")
        tokenizer = load_tokenizer(name, revision=revision, trust_remote_code=trust)
    return name, model, tokenizer
