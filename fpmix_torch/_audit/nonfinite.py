"""Finds where a step first goes non-finite, by checking each operation."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def given(model: nn.Module) -> str | None:
    return next((f"{name} is given with such a value" for name, p in model.named_parameters() if _badness(p)), None)


def first(step: Callable[[], Any], modules: list[str]) -> str:
    with _Checker(modules) as checker:
        step()
    return checker.found or "an input, a buffer or a constant brings it in"


def _badness(tree: Any) -> int:
    """2 with a NaN, 1 with an infinity, else 0."""

    def of(x: Any) -> int:
        if isinstance(x, Tensor) and x.is_floating_point() and x.itemsize > 1 and x.layout == torch.strided:
            return 2 if x.isnan().any() else int(x.isinf().any())
        return 0 if not isinstance(x, float) else 2 if math.isnan(x) else int(math.isinf(x))

    return max(map(of, tree_leaves(tree)), default=0)


class _Checker(TorchDispatchMode):
    """An operation is to blame if its results are worse than its operands, so a mask of -inf is not."""

    def __init__(self, modules: list[str]) -> None:
        super().__init__()
        self.modules = modules
        self.found: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if self.found or "empty" in name or name.startswith("resize"):
            return func(*args, **kwargs or {})
        before, result = _badness((args, kwargs)), func(*args, **kwargs or {})
        if (badness := _badness(result)) > before:
            node = torch._C._current_autograd_node()
            place = (
                f"backward, at {node.name()}" if node else f"forward, in {self.modules[-1] or 'the root or the loss'}"
            )
            self.found = f"{name} gives {'inf' if badness == 1 else 'NaN'} in {place}"
        return result
