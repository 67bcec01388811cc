"""Watches what torch really runs, below autocast and fpmix."""

from torch.utils._python_dispatch import TorchDispatchMode


class ProductTypes(TorchDispatchMode):
    """`seen` gets the dtype of each matrix product and convolution."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in ("mm", "addmm", "bmm", "baddbmm", "convolution"):
            self.seen.append(result.dtype)
        return result
