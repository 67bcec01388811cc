"""`Adam` and `AdamW`: the fused kernel as torch optimizers."""

from typing import ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fpmix_core.optim import levels
from fpmix_kernels import abi
from fpmix_kernels.moments import GradientCheck, Hyperparameters, Item, Moments
from fpmix_kernels.pickling import pickled_as
from fpmix_torch._ops import adam as kernel
from fpmix_torch._ops import shards
from fpmix_torch._ops.scaling import as_scalar
from fpmix_torch._optim import state as states
from fpmix_torch._optim.conversion import replaces
from fpmix_torch._optim.fused import FusedOptimizer, Group, Pending, Storage
from fpmix_torch._state import fp8_gradient


@pickled_as("fpmix_torch.Adam")
@replaces(torch.optim.Adam)
class Adam(FusedOptimizer, torch.optim.Adam):
    """`torch.optim.Adam` as one kernel, with low-bit moments. A step with a non-finite gradient is skipped.

    Args:
        opt_level: "O0" and "O1" keep float32 moments, "O2" 8 and 16 bits, "O3" 8 and 8. A group may have its own.
        max_norm: Clips all the gradients to this L2 norm, in the same pass. `.grad` is not changed.
        seed: Seeds the stochastic rounding of moments and 16-bit weights.
    """

    _storage: ClassVar[Storage] = states

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        opt_level: str = "O0",
        max_norm: float | None = None,
        seed: int = 0,
    ) -> None:
        if foreach is False or fused is False:
            raise ValueError("fpmix's Adam is always one fused call for all tensors. Leave out foreach and fused.")
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": None,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": None,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults, opt_level, max_norm, seed)

    @classmethod
    def _check_settings(cls, group: Group, level: levels.Level) -> None:
        for name in ("amsgrad", "differentiable"):
            if group.get(name):
                raise ValueError(f"fpmix's Adam does not support {name}=True. Leave it out, or use torch's.")
        for name in ("lr", "eps", "weight_decay"):
            # Reading a value off the CPU would wait for its device.
            if not isinstance(group[name], Tensor) or group[name].is_cpu:
                levels.check_at_least_zero(name, group[name])
        levels.check_betas(("betas[0]", "betas[1]"), group["betas"][0], group["betas"][1], level)

    @classmethod
    def _check_same_algorithm(cls, saved: Group, own: Group) -> None:
        if "betas" not in saved:
            raise ValueError("the saved optimizer is not an Adam or AdamW. Start this one afresh instead.")
        decoupled = own["decoupled_weight_decay"]
        if saved.get("weight_decay") and saved.get("decoupled_weight_decay", decoupled) != decoupled:
            raise ValueError("one of the saved optimizer and this one is Adam, the other AdamW. Use the same kind.")

    def _update(self, pending: list[Pending], check: GradientCheck, seed: int) -> None:
        shared: dict[tuple[int, torch.device], tuple[Tensor, int]] = {}
        by_device: dict[torch.device, list[Item]] = {}
        for group, weight, number in pending:
            state, device = self.state[weight], weight.device
            if (key := (id(group), device)) not in shared:
                shared[key] = _hyperparameters(group, device), _flags(group)
            settings, flags = shared[key]
            grad = fp8_gradient.value_of(weight.grad)
            item = Item(weight, grad, states.moments_of(state), settings, state["step"], flags, number)
            by_device.setdefault(device, []).append(_own_part(item) if shards.is_distributed(weight) else item)
        for items in by_device.values():
            kernel.step_(items, check, seed)


@pickled_as("fpmix_torch.AdamW")
@replaces(torch.optim.AdamW)
class AdamW(Adam, torch.optim.AdamW):
    """`torch.optim.AdamW` as one kernel, with low-bit moments. A step with a non-finite gradient is skipped.

    It is an instance of torch's class, so schedulers and trainers take it.

    Args:
        params, lr, betas, eps, weight_decay, maximize, capturable: As in `torch.optim.AdamW`.
        amsgrad, differentiable: Not supported: `True` raises.
        foreach, fused: The step is always one fused call, so `False` raises.
        opt_level: "O0" and "O1" keep float32 moments, "O2" 8 and 16 bits, "O3" 8 and 8. A group may have its own.
        max_norm: Clips all the gradients to this L2 norm, in the same pass. `.grad` is not changed.
        seed: Seeds the stochastic rounding of moments and 16-bit weights.

    Example:
        >>> import fpmix_torch, torch
        >>> weight = torch.nn.Parameter(torch.ones(128, 128))
        >>> optimizer = fpmix_torch.AdamW([weight], lr=0.1, opt_level="O3")
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> print(f"{weight.mean():.2f}")
        0.90
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        opt_level: str = "O0",
        max_norm: float | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            opt_level=opt_level,
            max_norm=max_norm,
            seed=seed,
        )


def _flags(group: Group) -> int:
    flags = abi.DECOUPLED if group["decoupled_weight_decay"] else abi.COUPLED
    if group["maximize"]:
        flags |= abi.MAXIMIZE
    return flags


def _hyperparameters(group: Group, device: torch.device) -> Tensor:
    betas = group["betas"]
    values = Hyperparameters(group["lr"], 1 - betas[0], 1 - betas[1], group["eps"], 0.0, group["weight_decay"])
    if device.type == "cpu" and not any(isinstance(value, Tensor) for value in values):
        return torch.tensor(values, dtype=torch.float32, device=device)
    # Filled on the device: a copy from the host would wait, and could not be captured in a graph.
    scalars = [float(value) if isinstance(value, Tensor) and value.is_cpu else value for value in values]
    return torch.stack([as_scalar("a setting", value, torch.float32, device) for value in scalars])


def _own_part(item: Item) -> Item:
    """This rank's part of a sharded parameter, which is rounded as it would be within the whole."""
    first = levels.as_seed(shards.first_element(item.weight) % 2**32)
    return item._replace(
        weight=shards.local(item.weight),
        grad=shards.local(item.grad),
        moments=Moments(*map(shards.local, item.moments)),
        first=torch.full_like(item.steps_taken, first),
    )
