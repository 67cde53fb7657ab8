"""A stand-in for a GPU, so that a tensor on the wrong device fails on a machine that has only a CPU.

Its tensors are torch's meta tensors. Each one's storage is given a twin on the CPU, where the work is really done.
"""

import warnings
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE, CPU = torch.device("meta"), torch.device("cpu")
MAY_MIX = {"copy_", "_to_copy"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def values_of(tensor):
    """The CPU tensor that holds a tensor's values."""
    if not tensor.is_meta:
        return tensor
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().twin, *layout_of(tensor))


def on_device(tensor):
    storage = torch.UntypedStorage(tensor.untyped_storage().nbytes(), device=DEVICE)
    storage.twin = tensor.untyped_storage()
    return torch.empty(0, dtype=tensor.dtype, device=DEVICE).set_(storage, *layout_of(tensor))


def layout_of(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_input_there = any(tensor.is_meta for tensor in tensors)
        is_output_there = kwargs["device"] == DEVICE if kwargs.get("device") else is_input_there
        if func.is_view or torch.Tag.inplace_view in func.tags or not (is_input_there or is_output_there):
            return func(*args, **kwargs)

        # CUDA takes a CPU tensor of one number anywhere, and indices from the CPU for a tensor of its own.
        operands = [args[0], *args[2:3]] if name in INDEXING else tensors
        if name not in MAY_MIX and is_input_there and any(tensor.is_cpu and tensor.ndim for tensor in operands):
            raise RuntimeError(f"{func} was given tensors on two devices.")
        twins = {id(tensor): values_of(tensor) for tensor in tensors}
        args, kwargs = tree_map_only(Tensor, lambda tensor: twins[id(tensor)], (args, kwargs))
        result = func(*args, **kwargs | ({"device": CPU} if kwargs.get("device") else {}))
        inputs = {id(twins[id(tensor)]): tensor for tensor in tensors}

        def output(tensor):
            return inputs[id(tensor)] if id(tensor) in inputs else on_device(tensor) if is_output_there else tensor

        return tree_map_only(Tensor, output, result)


class Literals(TorchFunctionMode):
    """For the meta device, torch drops the values of a Python list before any operation sees them."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.tensor(part, dtype=torch.long) if isinstance(part, list) else part for part in index)
            args = (args[0], index, *args[2:])
        if func is Tensor.new_tensor:
            func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, "device": args[0].device} | kwargs
        if func in (torch.tensor, torch.as_tensor) and str(kwargs.get("device")) == DEVICE.type:
            is_tensor = isinstance(args[0], Tensor)
            return func(*args, **kwargs | {"device": args[0].device if is_tensor else CPU}).to(DEVICE)
        return func(*args, **kwargs)


@contextmanager
def second_device():
    """Within the block, tensors on `DEVICE` hold values, and cannot be mixed with those on the CPU."""
    begin_autocast, save, load = torch.autocast.__init__, torch.save, torch.load

    def autocast_on_cpu(self, device_type, *args, **options):
        begin_autocast(self, "cpu" if device_type == DEVICE.type else device_type, *args, **options)

    def save_with_values(content, file):
        save(tree_map_only(Tensor, Tensor.cpu, content), file)

    def load_with_values(file, device, **options):
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), load(file, CPU, **options))

    with (
        mock.patch.object(torch.autocast, "__init__", autocast_on_cpu),
        mock.patch.multiple(torch, save=save_with_values, load=load_with_values),
        warnings.catch_warnings(),
        Literals(),
        Operations(),
    ):
        warnings.filterwarnings("ignore", ".*to a meta parameter")  # Here that copy does happen.
        yield
