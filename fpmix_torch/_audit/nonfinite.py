"""Finds where a step first goes non-finite, by checking each operation."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fpmix_core.audit.blame import FINITE, INFINITE, NAN, Blame
from fpmix_kernels.formats import dtype_name


def given(model: nn.Module) -> str | None:
    return next((f"{name} is given with such a value" for name, p in model.named_parameters() if _badness(p)), None)


def first(step: Callable[[], Any], modules: list[str]) -> str:
    with _Checker(modules) as checker:
        step()
    return str(checker.blame)


def _badness(tree: Any) -> int:
    def of(x: Any) -> int:
        if isinstance(x, Tensor) and x.is_floating_point() and x.itemsize > 1 and x.layout == torch.strided:
            return NAN if x.isnan().any() else INFINITE if x.isinf().any() else FINITE
        return FINITE if not isinstance(x, float) or math.isfinite(x) else NAN if math.isnan(x) else INFINITE

    return max(map(of, tree_leaves(tree)), default=FINITE)


class _Checker(TorchDispatchMode):
    def __init__(self, modules: list[str]) -> None:
        super().__init__()
        self.modules = modules
        self.blame = Blame()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if self.blame.is_settled or "empty" in name or name.startswith("resize"):
            return func(*args, **kwargs or {})
        before, result = _badness((args, kwargs)), func(*args, **kwargs or {})
        if (badness := _badness(result)) > before:
            node = torch._C._current_autograd_node()
            place = (
                f"backward, at {node.name()}" if node else f"forward, in {self.modules[-1] or 'the root or the loss'}"
            )
            dtype = next(x.dtype for x in (*tree_leaves(result), torch.ones(())) if isinstance(x, Tensor))
            self.blame.note(name, badness, dtype_name(dtype), place)
        return result
