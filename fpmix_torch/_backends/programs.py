"""What a back end is given to record, and what it makes of that."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

# A tensor's shape and dtype.
Outline = tuple[Sequence[int], torch.dtype]
# From a `linear.Kernels` and some arrays to a list of arrays. Any of the arrays may be `None`.
Recordable = Callable[..., list[Any]]


class Program(Protocol):
    outlines: Sequence[Outline | None]
    """Those of its results."""

    def __call__(self, ends: Tensor | None, *inputs: Tensor | None) -> Sequence[Any]: ...
