"""A second kind of device for machines without a GPU: "posing:0" and "posing:1" compute on the CPU.

Like a GPU, it refuses an operation whose tensors lie on two devices, a CPU's random generator, and
`numpy()`. Like MPS, it refuses float64. Importing this takes torch's one slot for a custom backend for good,
so only a process of its own may do that.
"""

from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
_COPIES = (aten.copy_, aten._to_copy, aten._copy_from)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_FACTORIES = (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.eye.m),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.linspace.default),
)


class Refused(BaseException):
    """Not an Exception, so that no handler in the code under test can hide it."""


class Posing(Tensor):
    """Its values are those of the CPU tensor `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host, device):
        if host.dtype == torch.float64:
            raise Refused("This device has no float64.")
        layout = {} if host.is_sparse else {"strides": host.stride(), "storage_offset": host.storage_offset()}
        device = torch.device("posing", device.index or 0)
        tensor = cls._make_wrapper_subclass(cls, host.shape, dtype=host.dtype, device=device, **layout)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, *args, **(kwargs or {}))

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        if name == "data":
            self.host = value.host

    def __repr__(self):
        return f"{self.host!r} on {self.device}"

    def new_tensor(self, data, **keywords):
        # torch would take the backend's current device, and this one has none.
        return super().new_tensor(data, **{"device": self.device} | keywords)

    def tolist(self):
        return self.host.tolist()

    def numpy(self):
        raise Refused("Copy the tensor to the CPU before calling numpy().")


def _run(operation, *args, **keywords):
    inputs = tree_leaves((args, keywords))
    posing = [value for value in inputs if isinstance(value, Posing)]
    device = keywords.get("device") or posing[0].device
    if operation.overloadpacket not in _COPIES and posing:
        _check(operation, inputs, posing[0].device)
    args, keywords = tree_map_only(Posing, lambda tensor: tensor.host, (args, keywords))
    if keywords.get("device") is not None:
        keywords["device"] = torch.device("cpu")
    result = operation(*args, **keywords)
    if operation._schema.is_mutable:
        changed = {id(tensor.host): tensor for tensor in posing}
        return tree_map_only(Tensor, lambda host: changed.get(id(host), host), result)
    return result if device.type == "cpu" else tree_map_only(Tensor, partial(Posing, device=device), result)


def _check(operation, inputs, device):
    """As with CUDA, a CPU tensor may be an index, or a scalar that is not written to."""
    for place, value in enumerate(inputs):
        if isinstance(value, torch.Generator):
            raise Refused(f"{operation} was given a CPU's generator.")
        if not isinstance(value, Tensor) or value.device == device:
            continue
        is_index = operation.overloadpacket in _INDEXING and place > 0 and not value.is_floating_point()
        is_scalar = value.dim() == 0 and (place > 0 or not operation._schema.is_mutable)
        if not (value.is_cpu and (is_index or is_scalar)):
            raise Refused(f"{operation} was given tensors on {device} and {value.device}.")


def _copy_from(source, target, non_blocking=False):
    getattr(target, "host", target).copy_(getattr(source, "host", source))
    return target


def _to_copy(tensor, **keywords):
    """torch would ask this backend for a sparse tensor, which it cannot make."""
    if keywords.get("device", tensor.device).type == "posing":
        return Posing(tensor.clone(), keywords["device"])
    return tensor.clone()


def _in_one_thread(function, *args, **keywords):
    with torch.autograd.set_multithreading_enabled(False):
        return function(*args, **keywords)


_setup_privateuseone_for_python_backend("posing")
_kernels = torch.library.Library("aten", "IMPL")
for _factory in _FACTORIES:
    _kernels.impl(_factory, partial(_run, _factory), "PrivateUse1")
_kernels.impl("_copy_from", _copy_from, "PrivateUse1")
_kernels.impl("_to_copy", _to_copy, "SparsePrivateUse1")
_kernels.impl("_sparse_mm", partial(_run, aten._sparse_mm.default), "AutogradPrivateUse1")
# Autograd has a thread for only the first device of a backend that is written in Python.
torch.autograd.grad = partial(_in_one_thread, torch.autograd.grad)
