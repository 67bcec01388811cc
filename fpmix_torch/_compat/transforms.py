"""What `torch.func` and `torch.export` are doing to the code that runs."""

import torch
from torch import Tensor


def may_require_grad(x: Tensor) -> bool:
    """Under `vmap`, a tensor hides whether it does.

    `torch.func.debug_unwrap` could look inside, but its use in a transformed function is documented as undefined, and
    `torch.compile` can trace neither it nor these.
    """
    if x.requires_grad:
        return True
    if torch.compiler.is_compiling():
        return torch._C._are_functorch_transforms_active()
    return torch._C._functorch.is_functorch_wrapped_tensor(x) and may_require_grad(torch._C._functorch.get_unwrapped(x))


def is_exporting() -> bool:
    """Under `torch.compile`, torch 2.11 takes the public `torch.compiler.is_exporting()` itself to be true."""
    return torch.compiler._is_exporting_flag
