"""A second device that computes on the CPU and, like Apple's MPS, has no float64.

Its tensors also refuse to mix with the CPU's or to become numpy arrays, as those of any accelerator do.
"""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("lazy", 0)  # a kind that every build of torch knows, and that nothing else here uses
aten = torch.ops.aten
# MPS converts on the CPU before it uploads, so only these may read a float64 tensor.
_COPIES = {aten._to_copy.default, aten.copy_.default}
_CROSSING = {*_COPIES, aten.empty_like.default}  # these may take a tensor of another device
_INDEXING = {aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, device=DEVICE):
        if held.dtype == torch.float64:
            raise TypeError("This device has no float64.")
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, held.shape, device=device, **layout)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _is_ours(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == DEVICE.type


def _run(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    ours = {id(tensor.held): tensor for tensor in tensors if isinstance(tensor, OnDevice)}
    if not ours and not _is_ours(kwargs.get("device")):
        return func(*args, **kwargs)
    here = next((tensor.device for tensor in ours.values() if tensor.ndim), None)
    here = here or next((tensor.device for tensor in ours.values()), DEVICE)
    if func not in _CROSSING and any(tensor.device != here for tensor in ours.values()):
        raise RuntimeError(f"{func} got tensors on two stand-in devices.")
    if _is_ours(kwargs.get("device")):
        here = torch.device(DEVICE.type, torch.device(kwargs["device"]).index or 0)
    wrap = partial(OnDevice, device=here)
    others = [tensor for tensor in tensors if not isinstance(tensor, OnDevice) and tensor.ndim]
    if others and func not in _CROSSING and not (func in _INDEXING and isinstance(args[0], OnDevice)):
        raise RuntimeError(f"{func} got tensors on two devices.")
    leaves = kwargs.get("device") is not None and not _is_ours(kwargs["device"])
    held_args, held_kwargs = tree_map_only(OnDevice, lambda tensor: tensor.held, (args, kwargs))
    result = func(*held_args, **held_kwargs | ({"device": "cpu"} if _is_ours(kwargs.get("device")) else {}))
    if leaves or (func is aten.copy_.default and not isinstance(args[0], OnDevice)):
        if func in _COPIES and result.dtype == torch.float64:
            raise TypeError("This device has no float64, and converts before it downloads.")
        return result
    if func._schema.is_mutable:
        return tree_map_only(torch.Tensor, lambda held: ours[id(held)] if id(held) in ours else wrap(held), result)
    return tree_map_only(torch.Tensor, wrap, result)


class _Dispatching(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class _Constructing(TorchFunctionMode):
    """Tensors that are made from Python's data reach no dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _get_current_dispatch_mode() is None and any(
            isinstance(value, torch.device) and _is_ours(value) for value in (*args, *kwargs.values())
        ):
            with _Dispatching():  # the model makes its constants with every such mode switched off
                return self.__torch_function__(func, types, args, kwargs)
        if func in (torch.tensor, torch.as_tensor) and _is_ours(kwargs.get("device")):
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        if func is torch.Tensor.new_tensor and isinstance(args[0], OnDevice):
            return args[0].held.new_tensor(*args[1:], **kwargs).to(args[0].device)
        if func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], OnDevice):
            target, index, *values = args
            parts = index if isinstance(index, tuple) else (index,)
            index = tuple(torch.tensor(part, dtype=torch.long) if isinstance(part, list) else part for part in parts)
            args = (target, index, *(v if torch.is_tensor(v) else torch.tensor(v, dtype=target.dtype) for v in values))
        return func(*args, **kwargs)


@contextmanager
def stand_in_device(count=1):
    """Within this block, tensors and models can be moved to the device that it gives, and to the others of `count`."""
    # A real device has a module, as torch.mps.
    with (
        mock.patch.object(torch, "lazy", torch.cpu, create=True),
        mock.patch.object(torch.cpu, "device_count", return_value=count),
        _Constructing(),
        _Dispatching(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield DEVICE
