"""Weight gradients that are stored as FP8 once they are complete."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fpmix_kernels.formats import QTensor
from fpmix_kernels.moments import GRADIENT_FORMAT
from fpmix_kernels.state_blocks import BLOCK, as_rows
from fpmix_torch._compat import subclasses
from fpmix_torch._compat.pytree import tree_map_only
from fpmix_torch._compat.tensors import post_accumulate_grad_hooks
from fpmix_torch._ops import fp8

_Grad = TypeVar("_Grad", bound=Tensor | None)

# What may be asked of a stand-in without its values.
_METADATA = frozenset(
    {
        *("shape", "dtype", "device", "layout", "ndim", "itemsize", "requires_grad", "grad_fn", "is_leaf"),
        *("size", "dim", "numel", "element_size", "untyped_storage", "requires_grad_", "detach_", "__len__"),
        *("is_cpu", "is_cuda", "is_meta", "is_sparse", "is_floating_point", "is_complex", "stride"),
        subclasses.VERSION_PROPERTY,
    }
)


class StandIn(Tensor):
    """What `.grad` holds in place of an FP8 gradient. Its own memory is one NaN.

    With `None` there, `zero_grad` could not clear the gradient, and torch's clipping would silently
    leave it out. Any operation on a stand-in first widens its gradient to the weight's type.
    """

    value: QTensor[Tensor] | Tensor

    @classmethod
    def of(cls, grad: Tensor) -> "StandIn":
        stand_in = grad.new_full((), torch.nan).expand(grad.shape).as_subclass(cls)
        stand_in.value = fp8.quantize(grad.reshape(as_rows(grad.shape)), GRADIENT_FORMAT, block=(1, BLOCK))
        return stand_in

    def widened(self) -> Tensor:
        if isinstance(self.value, QTensor):
            self.value = fp8.dequantize(self.value, self.dtype).view(self.shape)
        return self.value

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        assigns_it = func.__name__ == "__set__" and not isinstance(args[0], StandIn)
        if name in _METADATA or assigns_it:
            with subclasses.as_plain_tensors():
                return func(*args, **kwargs or {})
        if func.__name__ == "__set__" and func.__self__.__name__ == "data":
            args[0].value = args[1]
            return None
        args, kwargs = tree_map_only(StandIn, StandIn.widened, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.widened().clone()


def value_of(grad: _Grad) -> _Grad | QTensor[Tensor] | Tensor:
    """What a `.grad` holds: a tensor, a `QTensor` in rows, or `None`."""
    return grad.value if isinstance(grad, StandIn) else grad


def store_as_fp8(weight: nn.Parameter, waits: bool = False) -> None:
    """From now on. If it `waits`, a gradient stays as it is until `finish`, for DDP to read."""
    if weight.requires_grad and not is_stored_as_fp8(weight):
        _Hooks(weight)
    for hooks in _hooks_of(weight):
        hooks.waits = waits
    if waits and isinstance(weight.grad, StandIn):
        weight.grad = weight.grad.widened()


def finish(weight: Tensor) -> None:
    for hooks in _hooks_of(weight):
        hooks.store(weight)


def store_as_usual(weight: Tensor) -> None:
    for hooks in _hooks_of(weight):
        if isinstance(weight.grad, StandIn):
            weight.grad = weight.grad.widened()
        for handle in hooks.handles:
            handle.remove()


def is_stored_as_fp8(weight: Tensor) -> bool:
    return bool(_hooks_of(weight))


def _hooks_of(weight: Tensor) -> list["_Hooks"]:
    return [hook for hook in post_accumulate_grad_hooks(weight) if isinstance(hook, _Hooks)]


def consume(weights: Iterable[Tensor]) -> None:
    """Frees the gradients of those weights that store them as FP8."""
    for weight in weights:
        if post_accumulate_grad_hooks(weight) and is_stored_as_fp8(weight):
            weight.grad = None


class _Hooks:
    """A first gradient is stored as FP8. A sum stays in the weight's type: 64 sums in e4m3 are 35% off."""

    def __init__(self, weight: Tensor) -> None:
        self.is_sum = self.waits = False
        # Held weakly, or the weight and its hooks would keep each other alive.
        self._weight = weakref.ref(weight)
        self.handles = weight.register_hook(self._before), weight.register_post_accumulate_grad_hook(self)

    # Copies of the weight get hooks of their own, so torch need not warn that these are not saved.
    @torch.utils.hooks.unserializable_hook
    @torch.compiler.disable
    def _before(self, _: Tensor) -> None:
        weight = self._weight()
        assert weight is not None
        self.is_sum = weight.grad is not None
        if isinstance(weight.grad, StandIn):
            weight.grad = weight.grad.widened()

    @torch.compiler.disable
    def __call__(self, weight: Tensor) -> None:
        if not self.waits:
            self.store(weight)

    def store(self, weight: Tensor) -> None:
        grad = weight.grad
        if type(grad) is Tensor and not (self.is_sum or grad.is_sparse or grad.requires_grad):
            weight.grad = StandIn.of(grad)
