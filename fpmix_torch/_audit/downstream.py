"""Follows an fp16 product's result through the operations after it, which autocast leaves in fp16 too."""

from collections.abc import Callable

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from fpmix_core.audit.records import Record
from fpmix_torch._policy.functions import Function

# Casts, and what autocast runs in float32 on a GPU.
_WIDENING = ("float", "double", "to", "type", "type_as", "exp", "expm1", "pow", "square", "sum", "cumsum", "prod")
_SCALING = ("mul", "rmul", "div", "truediv")
# A mask's fill follows its tensor's type, so it is this large only in float32.
_MASK_FILL = 1e30


class DownstreamRanges:
    """Notes, in a product's record, how large the fp16 values that are made from its output get."""

    def __init__(self, amax: Callable[[Tensor], Tensor]) -> None:
        self._amax = amax
        self._sources = WeakTensorKeyDictionary()
        """For each tensor that would be fp16, the products of which any would make it float32 if promoted."""

    def start(self, output: Tensor, record: Record) -> None:
        self._sources[output] = (record,)

    def follow(self, func: Function, operands: list[Tensor], result: object) -> None:
        name = getattr(func, "__name__", "").strip("_")
        if name in _WIDENING or name.endswith(("norm", "softmax", "loss")):
            if isinstance(result, Tensor):
                self._sources.pop(result, None)
            return

        floats = [x for x in operands if x.is_floating_point() and x.ndim]
        if not floats:
            return
        in_place = result is floats[0]
        # The result is fp16 only if all of these are.
        deciding = floats[:1] if in_place else floats
        if not all(x in self._sources for x in deciding):
            return
        sources = tuple(dict.fromkeys(record for x in deciding for record in self._sources[x]))
        may_have_grown = in_place or len(floats) > 1 or name in _SCALING

        for y in result if isinstance(result, tuple | list) else [result]:
            if isinstance(y, Tensor) and y.dtype == floats[0].dtype and y.numel():
                self._sources[y] = sources
                if may_have_grown and (amax := float(self._amax(y.detach()))) < _MASK_FILL:
                    sources[0].add_downstream(sources, amax)
