"""Finds where a step first goes non-finite, by checking each operation."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fpmix_core.audit.blame import Blame, Finiteness
from fpmix_kernels.formats import dtype_name
from fpmix_torch._compat.autograd_nodes import running_node_name
from fpmix_torch._compat.dispatch import TorchDispatchMode
from fpmix_torch._compat.pytree import tree_leaves
from fpmix_torch._policy.functions import Args, Function, Kwargs


def given(model: nn.Module) -> str | None:
    for name, parameter in model.named_parameters():
        if _worst_in(parameter) > Finiteness.FINITE:
            return f"{name} is given with such a value"
    return None


def first(step: Callable[[], object], modules: list[str]) -> str:
    with _NonfiniteSearch(modules) as search:
        step()
    return str(search.blame)


def _worst_in(tree: object) -> Finiteness:
    return max(map(_finiteness, tree_leaves(tree)), default=Finiteness.FINITE)


def _finiteness(x: object) -> Finiteness:
    if isinstance(x, Tensor) and x.is_floating_point() and x.itemsize > 1 and x.layout == torch.strided:
        return Finiteness.of(has_nan=bool(x.isnan().any()), has_inf=bool(x.isinf().any()))
    if isinstance(x, float):
        return Finiteness.of(has_nan=math.isnan(x), has_inf=math.isinf(x))
    return Finiteness.FINITE


class _NonfiniteSearch(TorchDispatchMode):
    def __init__(self, modules: list[str]) -> None:
        super().__init__()
        self.modules = modules
        self.blame = Blame()

    def __torch_dispatch__(
        self, func: Function, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        # An operator is named like "add.Tensor".
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}
        if self.blame.is_settled or "empty" in name or name.startswith("resize"):
            return func(*args, **kwargs)
        before = _worst_in((args, kwargs))
        result = func(*args, **kwargs)
        if (after := _worst_in(result)) > before:
            dtypes = [dtype_name(x.dtype) for x in tree_leaves(result) if isinstance(x, Tensor)]
            self.blame.note(name, after, dtypes[0] if dtypes else "float32", self._place())
        return result

    def _place(self) -> str:
        if node := running_node_name():
            return f"backward, at {node}"
        return f"forward, in {self.modules[-1] or 'the root or the loss'}"
