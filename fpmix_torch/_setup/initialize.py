"""`initialize`: a model and its optimizer, set up for one level."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fpmix_core.optim import levels
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.recipe import Recipe
from fpmix_kernels import moments
from fpmix_torch._distributed import fp8_training
from fpmix_torch._ops import shards
from fpmix_torch._optim.adam import AdamW
from fpmix_torch._optim.conversion import Conversion
from fpmix_torch._optim.fused import FusedOptimizer
from fpmix_torch._optim.weights import narrowable
from fpmix_torch._policy.products import DTYPES
from fpmix_torch._policy.wrap import Model, cast_parameter, check, check_casts, check_not_lazy, foreign_parameters, wrap
from fpmix_torch._state import fp8_gradient
from fpmix_torch._state.optimizers import parameters


def initialize(
    model: Model,
    optimizer: torch.optim.Optimizer | None = None,
    opt_level: str = "O1",
    *,
    policy: Policy | Recipe | str = "fp8",
    grads: str = "bf16",
    master_weights: bool = False,
) -> tuple[Model, FusedOptimizer]:
    """Wraps the model, casts its weights, and turns the optimizer into fpmix's fused one, all in place.

    Args:
        model: A module that is not inside DDP yet.
        optimizer: An `Adam` or `AdamW`, torch's or fpmix's, over the model's parameters. `None` makes an `AdamW`.
        opt_level: "O0" stores everything in float32. "O1" stores large weights in bfloat16. "O2" also stores their
            moments in 8 and 16 bits, and "O3" in 8 and 8.
        policy: The precision of the products, as for `wrap`. It cannot set `param`.
        grads: "bf16" leaves each gradient in its weight's type. "fp8" stores those of large weights as e4m3.
        master_weights: Keeps the weights in float32.

    Returns:
        `(model, optimizer)`. They are the objects that were given, so a scheduler keeps working.

    Example:
        >>> import fpmix_torch, torch
        >>> model = torch.nn.Linear(128, 128)
        >>> model, optimizer = fpmix_torch.initialize(model, torch.optim.AdamW(model.parameters()), "O2")
        >>> model(torch.ones(16, 128)).sum().backward()
        >>> optimizer.step()
        >>> print(model.weight.dtype, model.bias.dtype)
        torch.bfloat16 torch.float32
    """
    level, policy = levels.as_level(opt_level), check(model, levels.as_policy(policy))
    if grads not in ("bf16", "fp8"):
        raise ValueError(f"grads={grads!r} is not a choice. Choose from: 'bf16', 'fp8'.")
    if grads == "fp8" and opt_level == "O0":
        raise ValueError("opt_level='O0' keeps everything in float32. For grads='fp8', choose 'O1', 'O2' or 'O3'.")
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ValueError("DDP has fixed this model's types. Call initialize first, then DistributedDataParallel.")
    check_not_lazy(model)
    if optimizer is None:
        optimizer = AdamW(model.parameters())
    conversion = Conversion.prepare(optimizer, opt_level)

    dtypes = _weight_dtypes(model, optimizer, "fp32" if master_weights else level.weight)
    check_casts(model, dtypes)
    if grads == "fp8" and any(map(shards.is_distributed, dtypes)):
        raise ValueError(fp8_training.NOT_SHARDED)
    stores_fp8 = {
        name: grads == "fp8" and moments.is_large(weight.shape)
        for name, weight in model.named_parameters()
        if weight in dtypes
    }

    # All is checked, and nothing has been changed until here.
    wrap(model, policy)
    for weight, dtype in dtypes.items():
        cast_parameter(weight, dtype)
        fp8_gradient.store_as_usual(weight)
    fp8_training.set_up(model, stores_fp8)
    return model, conversion.apply()


def _weight_dtypes(
    model: nn.Module, optimizer: torch.optim.Optimizer, narrow_precision: str
) -> dict[nn.Parameter, torch.dtype]:
    """The type of each weight that the optimizer trains, or that is frozen."""
    trained, foreign, large = set(parameters(optimizer)), foreign_parameters(model), narrowable(model)
    dtypes = {}
    for name, weight in model.named_parameters():
        if not weight.is_floating_point() or weight in foreign:
            continue
        if weight.requires_grad and weight not in trained:
            continue  # Another optimizer would round a 16-bit weight to nearest, and lose small updates.
        # FSDP2 takes one type in each group.
        is_narrow = name in large or shards.is_distributed(weight)
        dtypes[weight] = DTYPES[narrow_precision if is_narrow else "fp32"]
    return dtypes
