"""Reading and writing a checkpoint's weight files, as safetensors or in PyTorch's own format."""

import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from rasteer.errors import InputError


def read_shard(path: Path) -> dict[str, Tensor]:
    """The tensors are mapped from the file where its format allows, and take memory only once read."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (OSError, SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"Cannot read the weights in {path} ({cause}). Download or save them again."
        ) from error


def write_shard(
    path: Path, tensors: dict[str, Tensor], like: Path | None = None, metadata: dict[str, str] | None = None
) -> None:
    """Write in the format that `path` names, with `metadata`, or that of the file `like`."""
    path.touch()
    usual_mode = path.stat().st_mode
    try:
        if path.suffix == ".safetensors":
            save_file(tensors, path, _metadata(like) if like else {"format": "pt", **(metadata or {})})
        else:
            torch.save(tensors, path)
    except (SafetensorError, RuntimeError) as error:
        # Both libraries report a full disk in an exception of their own.
        raise OSError(f"writing {path.name} failed; is the disk full? ({error})") from error
    # safetensors makes its files private, and a server often runs as another user.
    path.chmod(usual_mode)


def _metadata(path: Path) -> dict[str, str] | None:
    with safe_open(path, "pt") as file:
        return file.metadata()


class Weights:
    """Every tensor of a checkpoint by name. `headers` holds their shapes and dtypes, on the meta device."""

    def __init__(self, shards: Iterable[Path]) -> None:
        self.headers: dict[str, Tensor] = {}
        self._homes: dict[str, Path] = {}
        self._open: dict[str, Tensor] = {}
        for shard in shards:
            for key, tensor in read_shard(shard).items():
                self.headers[key], self._homes[key] = tensor.to("meta"), shard

    def read(self, key: str) -> Tensor:
        """One shard stays open, since neighbouring tensors are mostly read together."""
        if key not in self._open:
            self._open = read_shard(self._homes[key])
        return self._open[key]

    def close(self) -> None:
        self._open = {}
