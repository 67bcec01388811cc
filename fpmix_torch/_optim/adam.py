"""`Adam` and `AdamW`: the fused kernel as torch optimizers."""

import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fpmix_core.optim import levels
from fpmix_kernels import abi, formats, moments, scale_rule
from fpmix_kernels.backends.portable import adam as portable
from fpmix_kernels.moments import GradientCheck, Hyperparameters, Item
from fpmix_kernels.pickling import pickled_as
from fpmix_torch._backends import namespace as xp
from fpmix_torch._ops import adam as kernel
from fpmix_torch._ops import shards
from fpmix_torch._ops.scaling import as_scalar
from fpmix_torch._optim import state as states
from fpmix_torch._scaling import gradients
from fpmix_torch._state import fp8_gradient

Group = dict[str, Any]
_FLOATS = {getattr(torch, name) for name in formats.FLOATS}


def own_settings(opt_level: str, max_norm: float | None, seed: int) -> Group:
    """What fpmix adds to each of torch's parameter groups."""
    return {"opt_level": opt_level, "max_norm": max_norm, "seed": seed, "fpmix_format": moments.FORMAT}


def check_group(group: Group, first: Group) -> None:
    for name in ("amsgrad", "differentiable"):
        if group.get(name):
            raise ValueError(f"fpmix's Adam does not support {name}=True. Leave it out, or use torch's.")
    for name in ("lr", "eps", "weight_decay"):
        if not (isinstance(group[name], Tensor) and not group[name].is_cpu):
            levels.check_at_least_zero(name, group[name])
    levels.check_betas(
        ("betas[0]", "betas[1]"), group["betas"][0], group["betas"][1], levels.as_level(group["opt_level"])
    )
    levels.as_seed(group["seed"])
    if group["max_norm"] is not None:
        scale_rule.as_max_norm(group["max_norm"])
    for name in ("max_norm", "seed"):
        if group[name] != first[name]:
            raise ValueError(f"{name} is for the whole optimizer, but its groups differ in it. Give all the same.")


def check_weight(weight: Tensor, level: levels.Level) -> None:
    formats.check_float("each parameter", weight.dtype)
    states.check_shards(weight, level)


@pickled_as("fpmix_torch.Adam")
class Adam(torch.optim.Adam):
    """`torch.optim.Adam` as one kernel, with low-bit moments. A step with a non-finite gradient is skipped.

    Args:
        opt_level: "O0" and "O1" keep float32 moments, "O2" 8 and 16 bits, "O3" 8 and 8. A group may have its own.
        max_norm: Clips all the gradients to this L2 norm, in the same pass. `.grad` is not changed.
        seed: Seeds the stochastic rounding of moments and 16-bit weights.
    """

    # What `GradScaler` knows of the gradients, while it calls `step`. With no scale, it has unscaled
    # them itself, and only its overflow flag still holds.
    _fpmix_verdict: GradientCheck | None = None
    _last: GradientCheck | None = None
    _warned = False

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[Any, Any] = (0.9, 0.999),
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
        defaults: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        defaults |= {"maximize": maximize, "foreach": None, "capturable": capturable, "differentiable": differentiable}
        defaults |= {"fused": None, "decoupled_weight_decay": decoupled_weight_decay}
        torch.optim.Optimizer.__init__(self, params, defaults | own_settings(opt_level, max_norm, seed))

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            check_group(self.param_groups[-1], self.param_groups[0])
            for weight in self.param_groups[-1]["params"]:
                check_weight(weight, levels.as_level(self.param_groups[-1]["opt_level"]))
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    @property
    def grad_norm(self) -> Tensor | None:
        """The L2 norm of the last `step`'s gradients, before `max_norm`."""
        return None if self._last is None else self._last.norm

    @property
    def step_was_skipped(self) -> bool:
        return self._last is not None and bool(self._last.found_inf)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step()
        return loss

    def _step(self) -> None:
        pending = list(self._checked())
        if not pending:
            return
        verdict = self._fpmix_verdict
        if verdict is None or verdict.scale is None:
            found_inf, norm = gradients.measure(gradients.of(weight for _, weight, _ in pending))
            found_inf = found_inf if verdict is None else found_inf | verdict.found_inf.to(found_inf.device)
            verdict = GradientCheck(torch.ones_like(norm), torch.ones_like(norm), found_inf, norm)
            if found_inf.is_cpu and found_inf and not self._warned:
                warnings.warn(
                    "a step was skipped for a non-finite gradient. Check the loss; step_was_skipped shows later skips.",
                    stacklevel=2,
                )
                self._warned = True
        if (max_norm := self.param_groups[0]["max_norm"]) is not None:
            verdict = portable.clipped(xp, verdict, torch.full_like(verdict.norm, max_norm))
        if not (verdict.found_inf.is_cpu and verdict.found_inf):
            for items in self._items(pending):
                kernel.step_(items, verdict, levels.as_seed(self.param_groups[0]["seed"]))
        self._fpmix_finish(verdict)

    @torch.compiler.disable
    def _fpmix_finish(self, verdict: GradientCheck) -> None:
        """Ends a step. `GradScaler` calls this instead of `step` when it skips one."""
        self._last = verdict
        fp8_gradient.consume(weight for group in self.param_groups for weight in group["params"])

    def _checked(self) -> Iterator[tuple[Group, Tensor, int]]:
        """Each parameter that has a gradient, with its group and number. All are checked before any is changed."""
        numbers: dict[int, int] = {}
        for group in self.param_groups:
            check_group(group, self.param_groups[0])
            level = levels.as_level(group["opt_level"])
            for weight in group["params"]:
                if id(weight) in numbers:
                    continue
                numbers[id(weight)] = number = len(numbers)
                if (grad := weight.grad) is not None:
                    if weight.dtype not in _FLOATS or grad.dtype not in _FLOATS:
                        check_weight(weight, level)
                        formats.check_float("each gradient", grad.dtype)
                    if grad.layout != torch.strided or grad.shape != weight.shape or grad.device != weight.device:
                        raise TypeError(
                            f"parameter {number} needs a dense gradient of its shape. For sparse ones, use SparseAdam."
                        )
                    if shards.layout(grad) != shards.layout(weight):
                        raise ValueError(
                            f"parameter {number} and its gradient are sharded differently. First do:\n"
                            "    p.grad = p.grad.redistribute(placements=p.placements)"
                        )
                    if (state := self.state.get(weight)) and not states.is_ready(state, weight, level):
                        states.check(state, weight, level, number)
                        state.update(states.placed(state, weight))
                    yield group, weight, number

    def _items(self, pending: list[tuple[Group, Tensor, int]]) -> list[list[Item]]:
        """The kernel's work, device by device."""
        settings: dict[Any, Tensor] = {}
        by_device: dict[torch.device, list[Item]] = {}
        for group, weight, number in pending:
            state, device = self.state[weight], weight.device
            if not state:
                state.update(states.initial(weight, levels.as_level(group["opt_level"])))
            if (key := (id(group), device)) not in settings:
                settings[key] = _settings(group, device)
            flags = (abi.DECOUPLED if group["decoupled_weight_decay"] else abi.COUPLED) | abi.MAXIMIZE * group[
                "maximize"
            ]
            grad = fp8_gradient.value_of(weight.grad)
            item = Item(weight, grad, states.moments_of(state), settings[key], state["step"], flags, number)
            by_device.setdefault(device, []).append(_own_part(item) if shards.is_distributed(weight) else item)
        return list(by_device.values())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads this class's state, or that of torch's Adam or AdamW, which it converts to its own level."""
        state_dict = copy.copy(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        saved_groups = copy.deepcopy(state_dict["param_groups"])
        sizes = [[len(group["params"]) for group in groups] for groups in (saved_groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"the saved groups have {sizes[0]} parameters, but these have {sizes[1]}. Build the same groups."
            )

        groups, loaded = [], {}
        for saved, own in zip(saved_groups, self.param_groups, strict=True):
            level, is_ours = levels.as_level(own["opt_level"]), _check_saved_group(saved, own)
            groups.append({**own, **saved, "params": own["params"], "opt_level": own["opt_level"], "fused": None})
            check_group(groups[-1], groups[0])
            for key, weight in zip(saved["params"], own["params"], strict=True):
                if state := state_dict["state"].get(key):
                    if is_ours:
                        states.check(state, weight, level, key)
                    else:
                        states.check_convertible(state, weight, key)
                    loaded[weight] = states.placed(state, weight) if is_ours else states.converted(state, weight, level)
        self.state.clear()
        self.state.update(loaded)
        self.param_groups = groups
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)


@pickled_as("fpmix_torch.AdamW")
class AdamW(Adam, torch.optim.AdamW):
    """`fpmix_torch.Adam` with decoupled weight decay, and `torch.optim.AdamW`'s defaults."""

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[Any, Any] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options)


def _own_part(item: Item) -> Item:
    weight, grad, *arrays = map(shards.local, (item.weight, item.grad, *item.moments))
    first = torch.full_like(item.steps_taken, levels.as_seed(shards.first_element(item.weight) % 2**32))
    return item._replace(weight=weight, grad=grad, moments=moments.Moments(*arrays), first=first)


def _settings(group: Group, device: torch.device) -> Tensor:
    values = Hyperparameters(
        group["lr"], 1 - group["betas"][0], 1 - group["betas"][1], group["eps"], 0.0, group["weight_decay"]
    )
    if device.type == "cpu" and not any(isinstance(x, Tensor) for x in values):
        return torch.tensor(values, dtype=torch.float32, device=device)
    # Filled on the device: a copy from the host would wait, and could not be captured in a graph.
    return torch.stack(
        [as_scalar("a setting", float(x) if getattr(x, "is_cpu", False) else x, torch.float32, device) for x in values]
    )


def _check_saved_group(saved: Group, own: Group) -> bool:
    """Returns whether fpmix saved it."""
    if "betas" not in saved:
        raise ValueError("the saved optimizer is not an Adam or AdamW. Start this one afresh instead.")
    if (
        saved.get("weight_decay")
        and saved.get("decoupled_weight_decay", own["decoupled_weight_decay"]) != own["decoupled_weight_decay"]
    ):
        raise ValueError("one of the saved optimizer and this one is Adam, the other AdamW. Use the same kind.")
    if "fpmix_format" not in saved:
        return False
    if saved["fpmix_format"] != moments.FORMAT:
        raise ValueError(
            f"this optimizer was saved in format {saved['fpmix_format']}, not {moments.FORMAT}. Upgrade fpmix."
        )
    if levels.as_level(saved["opt_level"]).v_dtype != levels.as_level(own["opt_level"]).v_dtype:
        raise ValueError(
            f"this optimizer was saved at opt_level={saved['opt_level']!r}, not {own['opt_level']!r}. "
            "Load it at that level; initialize then converts it."
        )
    return True
