"""`GradScaler`: torch's scaler on fpmix's rule and kernel."""

import dataclasses
import warnings
from typing import Any

import torch
from torch import Tensor

from fpmix_kernels import scale_rule
from fpmix_kernels.moments import GradientCheck
from fpmix_kernels.pickling import pickled_as
from fpmix_kernels.scale_rule import ScaleRule
from fpmix_torch._ops import scaling as ops
from fpmix_torch._optim.adam import Adam
from fpmix_torch._scaling import gradients
from fpmix_torch._scaling.keeper import Keeper, map_tensors
from fpmix_torch._scaling.ledger import Entry, Ledger, parameters


@pickled_as("fpmix_torch.GradScaler")
class GradScaler(torch.amp.GradScaler):
    """A drop-in for `torch.amp.GradScaler`, with limits on the scale and fused clipping.

    Args:
        device: `None` follows the loss. As in torch, "cuda" disables the scaler if there is no GPU.
        **rule: The other fields of `ScaleRule`: `hysteresis`, `min_scale`, `max_scale`, `dynamic`.
    """

    # For a trainer that must see `optimizer.step` go uncalled, at the cost of a sync on a GPU.
    _skips_on_host = False
    # For a trainer that may ask twice in a step.
    _unscales_once = False

    def __init__(
        self,
        device: str | torch.device | None = None,
        init_scale: float = ScaleRule.init_scale,
        growth_factor: float = ScaleRule.growth_factor,
        backoff_factor: float = ScaleRule.backoff_factor,
        growth_interval: int = ScaleRule.growth_interval,
        enabled: bool = True,
        **rule: Any,
    ) -> None:
        if not isinstance(device, str | torch.device | None):
            raise TypeError(f"device must be a name such as 'cuda', not {device!r}. Pass init_scale by keyword.")
        rule.update(
            init_scale=init_scale,
            growth_factor=growth_factor,
            backoff_factor=backoff_factor,
            growth_interval=growth_interval,
        )
        self._keeper = Keeper(scale_rule.from_keywords(rule))
        self._ledger = Ledger()
        self._synced = False
        self._device = "cpu" if device is None else torch.device(device).type
        self._enabled = enabled
        if enabled and self._device == "cuda" and not torch.cuda.is_available():
            warnings.warn(
                "GradScaler('cuda') is disabled, because CUDA is not available. To scale on the CPU, "
                "leave out the device.",
                stacklevel=2,
            )
            self._enabled = False

    def scale(self, outputs: Any) -> Any:
        """A loss, or each of several, times the scale. Half precision is scaled in float32."""
        return map_tensors(self._scale_one, outputs) if self._enabled else outputs

    def _scale_one(self, loss: Tensor) -> Tensor:
        scaled = self._keeper.scaled(loss)
        if torch.compiler.is_compiling() or not scaled.requires_grad:
            self._ledger.count_backward()
        else:
            scaled.register_hook(self._ledger.count_backward)
        return scaled

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Unscales the optimizer's gradients in place, once per step."""
        if self._enabled:
            if not self._entry(optimizer, "unscale_"):
                self._unscale(optimizer)
            elif not self._unscales_once:
                raise RuntimeError("unscale_() has already been called on this optimizer since the last update().")

    def clip_grad_norm_(self, optimizer: torch.optim.Optimizer, max_norm: float) -> Tensor:
        """Unscales if that is still to do, and clips to an L2 norm. Returns the norm before clipping."""
        max_norm = scale_rule.as_max_norm(max_norm)
        entry = self._entry(optimizer, "clip_grad_norm_") if self._enabled else None
        if self._enabled and entry is None:
            entry = self._unscale(optimizer)
            params, found_inf, norm = entry.params, entry.found_inf, entry.norm
        else:
            params = parameters(optimizer)
            found_inf, norm = gradients.measure(gradients.of(params))
            if entry is not None:
                entry.found_inf = entry.found_inf | found_inf.to(entry.found_inf.device)
        gradients.clip_(params, found_inf, norm, max_norm)
        return norm.clone()

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscales if that is still to do, then calls `optimizer.step` unless a gradient is non-finite."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if kwargs.get("closure") is not None or (args and callable(args[0])):
            raise RuntimeError(
                "a closure would hand the optimizer scaled gradients. Call it yourself, then scaler.step(optimizer)."
            )
        is_ours = isinstance(optimizer, Adam)
        entry = self._entry(optimizer, "step")
        # fpmix's Adam unscales as it steps. Not if a hook would see the gradients first, though.
        if entry is None and is_ours and self._keeper.placed and not optimizer._optimizer_step_pre_hooks:
            entry = self._ledger.check(optimizer, self._keeper.state.loss_scale)
        entry = entry or self._unscale(optimizer)
        scale = None if entry.unscaled else self._keeper.state.loss_scale
        verdict = GradientCheck(scale, torch.ones_like(entry.norm), entry.found_inf, entry.norm)
        lent: dict[str, Any] = {"_fpmix_verdict": verdict} if is_ours else {}
        # A fused optimizer can skip by itself, which spares a GPU the sync. Not torch's on its first
        # step, though, when it would create state.
        if not entry.found_inf.is_cpu and getattr(optimizer, "_step_supports_amp_scaling", False) and optimizer.state:
            lent = {"found_inf": entry.found_inf.float(), "grad_scale": getattr(optimizer, "grad_scale", None)}
        if lent and not (entry.found_inf.is_cpu or self._skips_on_host):
            skip = False
        else:
            self._synced, skip = True, bool(entry.found_inf)
        result = None if skip else _step_with(optimizer, lent, args, kwargs)
        if skip and isinstance(optimizer, Adam):
            optimizer._fpmix_finish(verdict)
        entry.stepped = True
        self._ledger.stamp(entry)
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Ends the step, after every optimizer has had its turn. `new_scale` overrides the rule."""
        if not self._enabled:
            return
        if new_scale is not None:
            new_scale = scale_rule.as_scale("new_scale", new_scale)
        elif not self._ledger.entries:
            raise RuntimeError("no gradients were checked since the last update(). Call step(optimizer) first.")
        verdicts = [(entry.found_inf, entry.own_norm) for entry in self._ledger.entries.values() if entry.params]
        self._ledger.entries.clear()
        synced, self._synced = self._synced, False
        if verdicts:
            self._keeper.update(*ops.merge(verdicts), new_scale=new_scale, may_sync=synced)
        elif new_scale is not None:
            self._keeper.state.loss_scale.fill_(new_scale)

    @property
    def step_was_skipped(self) -> bool:
        """Whether any optimizer's latest step was skipped. It holds before and after `update`."""
        stepped = [entry.found_inf for entry in self._ledger.entries.values() if entry.stepped]
        return any(map(bool, stepped or [self._keeper.state.found_inf]))

    def metrics(self) -> dict[str, float]:
        """The scale, the gradient norm, and the skips in all and in a row, as of the last `update`."""
        return self._keeper.metrics(self._enabled)

    def get_scale(self) -> float:
        return self._keeper.state.loss_scale.item() if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._keeper.rule.growth_factor

    def get_backoff_factor(self) -> float:
        return self._keeper.rule.backoff_factor

    def get_growth_interval(self) -> int:
        return self._keeper.rule.growth_interval

    def set_growth_factor(self, new_factor: float) -> None:
        self._keeper.rule = dataclasses.replace(self._keeper.rule, growth_factor=new_factor)

    def set_backoff_factor(self, new_factor: float) -> None:
        self._keeper.rule = dataclasses.replace(self._keeper.rule, backoff_factor=new_factor)

    def set_growth_interval(self, new_interval: int) -> None:
        self._keeper.rule = dataclasses.replace(self._keeper.rule, growth_interval=new_interval)

    def state_dict(self) -> dict[str, Any]:
        """Plain values, which torch's scaler and `fpmix.scaler_from_dict` load too. Empty if disabled."""
        return self._keeper.state_dict() if self._enabled else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the scale, the counters and the settings, saved by this class, by torch's or from JAX."""
        if self._enabled:
            self._keeper.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        if self._ledger.entries:
            raise RuntimeError("a GradScaler can be pickled only between steps. Call update() first.")
        return {name: value for name, value in vars(self).items() if name not in ("_ledger", "_synced")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _ledger=Ledger(), _synced=False)

    def _entry(self, optimizer: torch.optim.Optimizer, method: str) -> Entry | None:
        entry = self._ledger.entries.get(id(optimizer))
        if entry is not None and entry.stepped:
            raise RuntimeError(f"{method}() comes after this optimizer's step(). Call update() between steps.")
        return entry

    def _unscale(self, optimizer: torch.optim.Optimizer, weights: Any = None) -> Entry:
        if not self._keeper.placed and any(p.grad is not None for p in parameters(optimizer)):
            raise RuntimeError("these gradients are not scaled. Call scaler.scale(loss).backward() first.")
        return self._ledger.unscale(optimizer, self._keeper.state.loss_scale, weights)

    # Private in torch, but read by libraries built on it.

    @property
    def _scale(self) -> Tensor | None:  # type: ignore[override]
        return self._keeper.state.loss_scale if self._keeper.placed else None

    _init_scale = property(lambda self: self._keeper.rule.init_scale)
    _growth_factor = property(get_growth_factor)
    _backoff_factor = property(get_backoff_factor)
    _growth_interval = property(get_growth_interval)
    _growth_tracker = property(lambda self: self._keeper.state.growth_tracker)

    def _get_growth_tracker(self) -> int:
        return int(self._keeper.state.growth_tracker)

    def _found_inf_per_device(self, optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
        entry = self._ledger.entries.get(id(optimizer))
        return {} if entry is None else {entry.found_inf.device: entry.found_inf.float()}


def _step_with(optimizer: Any, lent: dict[str, Any], args: Any, kwargs: Any) -> Any:
    """Steps with these attributes set, and takes them back whatever happens."""
    before = {name: vars(optimizer)[name] for name in lent if name in vars(optimizer)}
    vars(optimizer).update(lent)
    try:
        return optimizer.step(*args, **kwargs)
    finally:
        for name in lent:
            delattr(optimizer, name)
        vars(optimizer).update(before)
