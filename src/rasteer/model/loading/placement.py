"""Which devices a model is loaded on."""

from collections.abc import Callable

import torch

from rasteer import workers
from rasteer.errors import InputError

DeviceMap = str | dict[str, int | str]
ON_CPU: DeviceMap = {"": "cpu"}
# The rest of a GPU's free memory is left for activations and the key-value cache.
_MOST_FOR_WEIGHTS = 0.7


def device_map_for(device: str | None, weight_bytes: Callable[[], int]) -> DeviceMap:
    """`from_pretrained`'s device map. `weight_bytes` is called only to choose among several GPUs."""
    if device is not None and device != "auto":
        check_device(device)
        return {"": workers.local_rank() if device == "cuda" else str(device)}
    if not torch.cuda.is_available():
        return {"": "mps"} if torch.backends.mps.is_available() and workers.count() == 1 else ON_CPU
    gpus = torch.cuda.device_count()
    if workers.count() > 1:
        return {"": workers.local_rank() % gpus}
    # Spread over several GPUs, a model runs on one at a time, and every pass waits for the copies.
    if gpus > 1 and (gpu := gpu_with_room(weight_bytes())) is not None:
        return {"": gpu}
    return "auto"


def gpu_with_room(weight_bytes: int) -> int | None:
    """The CUDA GPU with the most free memory, if it has room to run a model of that size."""
    free = [torch.cuda.mem_get_info(gpu)[0] for gpu in range(torch.cuda.device_count())]
    return free.index(max(free)) if free and weight_bytes <= _MOST_FOR_WEIGHTS * max(free) else None


def check_device(device: str) -> None:
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"The device {device!r} is not available here. Use auto, cpu, or a GPU such as cuda:0."
        ) from error
