"""Sharing work between the processes of `torchrun` or `accelerate launch`.

Every process runs the same code on its share, and gets the same combined values back. With one
process these functions do nothing, and import no torch.
"""

import atexit
import os
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from rasteer.errors import RasteerError

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


def count() -> int:
    launched = "RANK" in os.environ and not os.environ.get("RASTEER_ALONE")
    return int(os.environ.get("WORLD_SIZE", "1")) if launched else 1


def rank() -> int:
    return int(os.environ["RANK"]) if count() > 1 else 0


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def is_first() -> bool:
    return rank() == 0


def share(items: Sequence[T]) -> Sequence[T]:
    """This process's run of `items`. `joined` puts the runs' results back in order."""
    return items[len(items) * rank() // count() : len(items) * (rank() + 1) // count()]


def joined(results: list[T]) -> list[T]:
    return [result for part in gathered(results) for result in part]


def gathered(value: T) -> list[T]:
    """Every process's `value`, by rank."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    _exchange("all_gather_object", values, value)
    return values


def summed(tensor: "Tensor") -> "Tensor":
    """Sum a tensor over the processes, in place."""
    if count() > 1:
        on_cpu = tensor.cpu().contiguous()
        _exchange("all_reduce", on_cpu)
        tensor.copy_(on_cpu)
    return tensor


def _exchange(operation: str, *arguments: Any) -> None:
    import torch.distributed as distributed

    try:
        getattr(distributed, operation)(*arguments, group=_group(distributed))
    except (RuntimeError, ValueError) as error:
        raise RasteerError(
            f"Another process of this run stopped answering, or never started: {error}"
        ) from error


@cache
def _group(distributed: Any) -> Any:
    # Only small CPU values travel, so gloo serves GPU runs too. It fails at once when a peer dies.
    timeout = timedelta(seconds=float(os.environ.get("RASTEER_WORKER_TIMEOUT", "1800")))
    if distributed.is_initialized():
        return distributed.new_group(backend="gloo", timeout=timeout)
    distributed.init_process_group("gloo", timeout=timeout)
    atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    return distributed.group.WORLD
