"""Keeps the torch demo quick on a CPU.

Without hardware for it, torch multiplies half-precision matrices some 20 times slower than float32
ones. It sums in float32 and rounds once, so a float32 product that is then rounded means the same.
XLA does this by itself.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


class QuickHalfProducts(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in PRODUCTS and args[0].is_cpu and args[0].itemsize == 2:
            return func(*(x.float() for x in args), **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})
