"""Counting what a step asks of its device, for tests and benchmarks."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

NO_WORK = ("empty", "new_empty", "_unsafe_view", "detach", "_record_function", "lift_fresh", "promote_types")
HOST_READS = ("_local_scalar_dense", "nonzero", "equal", "is_nonzero")


class Op(NamedTuple):
    name: str
    kind: str
    """`kernel`, `collective` or `sync`."""
    launches: int
    is_async: bool
    """Of a collective: whether later kernels go on meanwhile."""
    bytes: int
    """Read and written."""
    flops: int


class Counter(TorchDispatchMode):
    """Lists the ops that launch work, in order."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def count(self, kind):
        return sum(op.launches for op in self.ops if op.kind == kind)

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        name = function.__name__.partition(".")[0]
        if function.is_view or name.startswith(NO_WORK):
            return result
        kind = "collective" if function.namespace == "c10d" else "sync" if name in HOST_READS else "kernel"
        moved = arguments if kind == "collective" else (arguments, result)
        size = sum(tensor.nbytes for tensor in tree_leaves(moved) if isinstance(tensor, torch.Tensor))
        formula = flop_registry.get(function.overloadpacket)
        flops = formula(*arguments, **(keywords or {}), out_val=result) if formula else 0
        named = dict(zip((argument.name for argument in function._schema.arguments), arguments, strict=False))
        is_async = kind == "collective" and (named | (keywords or {})).get("async_op", True)
        self.ops.append(Op(name, kind, _launches(name, arguments), is_async, size, flops))
        return result


def _launches(name, arguments):
    """On CUDA, an op over lists of tensors is launched once if their layouts agree, and else for each tensor."""
    if not name.startswith(("_foreach", "_fused")):
        return 1
    first = arguments[0]
    lists = [one for one in arguments if isinstance(one, list | tuple) and one and isinstance(one[0], torch.Tensor)]
    alike = [one for one in lists if one[0].shape == first[0].shape]
    return 1 if all(len(set(map(_layout, tensors))) == 1 for tensors in zip(*alike, strict=True)) else len(first)


def _layout(tensor):
    return tuple(stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
