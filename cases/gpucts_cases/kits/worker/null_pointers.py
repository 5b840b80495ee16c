"""Keeps a user's kernel from being launched on meta or fake tensors, whose data pointers are null."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


class NullPointerGuard(TorchDispatchMode):
    """Makes `data_ptr()` raise, in Python and in C++, for every tensor that is made meanwhile."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.saw_custom_operator = False

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        self.saw_custom_operator |= function.namespace not in ("aten", "prim", "prims")
        return tree_map_only(torch.Tensor, _guarded, function(*arguments, **options or {}))


def _guarded(tensor: torch.Tensor) -> torch.Tensor:
    forbid = getattr(torch._C, "_set_throw_on_mutable_data_ptr", None)  # from torch 2.3 on
    if forbid and (tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor)):
        forbid(tensor)
    return tensor
