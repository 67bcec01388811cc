"""What it takes to make and serve subclasses of `Tensor`."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# Runs a function on a subclass as on a plain tensor. `Tensor.__torch_function__` would also convert the result.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass

# The property that holds a tensor's count of in-place changes, as `__torch_function__` is told its name.
VERSION_PROPERTY = "_version"


def with_local_part(outline: "DTensor", part: Tensor) -> "DTensor":
    """A DTensor like `outline` that holds this very `part`. `from_local` would move it to the mesh's device."""
    return type(outline)(part, outline._spec, requires_grad=part.requires_grad)


def change_class(x: Tensor, cls: type[Tensor]) -> None:
    """Makes this very object an instance of a subclass, for all who hold it.

    `torch.utils.swap_tensors` would assign the class just the same, and refuses a tensor that a graph or a weak
    reference holds.
    """
    x.__class__ = cls
