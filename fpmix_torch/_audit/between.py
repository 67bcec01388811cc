"""Follows an fp16 product's result through the operations after it, which autocast leaves in fp16 too."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fpmix_core.audit.records import Record

# Casts, and what autocast runs in float32 on a GPU.
_WIDENING = ("float", "double", "to", "type", "type_as", "exp", "expm1", "pow", "square", "sum", "cumsum", "prod")
# A mask's fill follows its tensor's type, so it is this large only in float32.
_MASK = 1e30


class Between:
    def __init__(self, amax: Callable[[Tensor], Tensor]) -> None:
        self.amax = amax
        self.sources = WeakTensorKeyDictionary()
        """For each tensor that would be fp16, the products of which any would make it float32 if promoted."""

    def start(self, y: Tensor, record: Record) -> None:
        self.sources[y] = (record,)

    def follow(self, func: Any, operands: list[Tensor], result: Any) -> None:
        name = getattr(func, "__name__", "").strip("_")
        floats = [x for x in operands if x.is_floating_point() and x.ndim]
        if name in _WIDENING or name.endswith(("norm", "softmax", "loss")):
            if isinstance(result, Tensor):
                self.sources.pop(result, None)
            return
        in_place = bool(floats) and result is floats[0]
        deciding = floats[:1] if in_place else floats
        if not (deciding and all(x in self.sources for x in deciding)):
            return
        sources = tuple(dict.fromkeys(record for x in deciding for record in self.sources[x]))
        for y in result if isinstance(result, tuple | list) else [result]:
            if isinstance(y, Tensor) and y.dtype == floats[0].dtype and y.numel():
                self.sources[y] = sources
                # Only what combines values, or changes them in place, can have grown.
                if (in_place or len(floats) > 1 or name in ("mul", "rmul", "div", "truediv")) and (
                    amax := float(self.amax(y.detach()))
                ) < _MASK:
                    sources[0].add_later(sources, amax)
