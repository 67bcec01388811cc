"""`GradScaler`: torch's scaler on fpmix's rule and kernel."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fpmix_core import old_names
from fpmix_kernels import scale_rule
from fpmix_kernels.moments import GradientCheck
from fpmix_kernels.pickling import pickled_as
from fpmix_kernels.scale_rule import ScaleRule
from fpmix_torch._compat import optimizers as compat
from fpmix_torch._compat.grad_scaler import GradScalerInternals
from fpmix_torch._ops import scaling as ops
from fpmix_torch._scaling.loss_scale import LossScale, map_tensors
from fpmix_torch._scaling.tracker import OptimizerRecord, UnscaleTracker
from fpmix_torch._state import gradients
from fpmix_torch._state.optimizers import UnscalingOptimizer, parameters


@pickled_as("fpmix_torch.GradScaler")
class GradScaler(GradScalerInternals):
    """A drop-in for `torch.amp.GradScaler`, with limits on the scale and fused clipping.

    Args:
        device: `None` follows the loss. As in torch, "cuda" disables the scaler if there is no GPU.
        init_scale: The loss scale to start from.
        growth_factor, growth_interval: The scale grows by this factor after that many finite steps in a row.
        backoff_factor: What the scale is multiplied by on overflow.
        enabled: With `False`, nothing is scaled, and `step` only calls the optimizer's.
        **rule: The other fields of `ScaleRule`: `hysteresis`, `min_scale`, `max_scale`, `dynamic`.

    Example:
        >>> import fpmix_torch, torch
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> optimizer, scaler = torch.optim.SGD([weight], lr=0.25), fpmix_torch.GradScaler()
        >>> scaler.scale(weight.sum()).backward()
        >>> scaler.step(optimizer)
        >>> scaler.update()
        >>> print(weight.tolist(), scaler.step_was_skipped)
        [0.75, 0.75] False
    """

    _loss_scale: LossScale
    # For a trainer that must see `optimizer.step` go uncalled, at the cost of a sync on a GPU.
    _skips_on_host = False
    # For a trainer that may call `unscale_` twice in a step. The second call then does nothing.
    _allows_repeated_unscale = False

    def __init__(
        self,
        device: str | torch.device | None = None,
        init_scale: float = ScaleRule.init_scale,
        growth_factor: float = ScaleRule.growth_factor,
        backoff_factor: float = ScaleRule.backoff_factor,
        growth_interval: int = ScaleRule.growth_interval,
        enabled: bool = True,
        **rule: float,
    ) -> None:
        if not isinstance(device, str | torch.device | None):
            raise TypeError(f"device must be a name such as 'cuda', not {device!r}. Pass init_scale by keyword.")
        rule.update(
            init_scale=init_scale,
            growth_factor=growth_factor,
            backoff_factor=backoff_factor,
            growth_interval=growth_interval,
        )
        self._loss_scale = LossScale(scale_rule.from_keywords(rule))
        self._tracker = UnscaleTracker()
        self._synced = False
        """Whether this step has waited for the device, so that reading more from it costs nothing."""
        device_type = "cpu" if device is None else torch.device(device).type
        if enabled and device_type == "cuda" and not torch.cuda.is_available():
            warnings.warn(
                "GradScaler('cuda') is disabled, because CUDA is not available. To scale on the CPU, "
                "leave out the device.",
                stacklevel=2,
            )
            enabled = False
        super().__init__(device_type, enabled)

    def scale(self, outputs: object) -> Any:
        """A loss, or each of several, times the scale. Half precision is scaled in float32."""
        return map_tensors(self._scale_one, outputs) if self.is_enabled() else outputs

    def _scale_one(self, loss: Tensor) -> Tensor:
        scaled = self._loss_scale.scaled(loss)
        if torch.compiler.is_compiling() or not scaled.requires_grad:
            self._tracker.count_backward()
        else:
            scaled.register_hook(self._tracker.count_backward)
        return scaled

    def unscale_(self, optimizer: Optimizer) -> None:
        """Unscales the optimizer's gradients in place, once per step."""
        if not self.is_enabled():
            return
        if self._record(optimizer, "unscale_") is None:
            self._unscale(optimizer)
        elif not self._allows_repeated_unscale:
            raise RuntimeError("unscale_() has already been called on this optimizer since the last update().")

    def clip_grad_norm_(self, optimizer: Optimizer, max_norm: float) -> Tensor:
        """Unscales if that is still to do, and clips to an L2 norm. Returns the norm before clipping."""
        max_norm = scale_rule.as_max_norm(max_norm)
        record = self._record(optimizer, "clip_grad_norm_") if self.is_enabled() else None
        if self.is_enabled() and record is None:
            record = self._unscale(optimizer)
            params, found_inf, norm = record.params, record.found_inf, record.norm
        else:
            params = parameters(optimizer)
            found_inf, norm = gradients.measure(gradients.of(params))
            if record is not None:
                record.found_inf = record.found_inf | found_inf.to(record.found_inf.device)
        gradients.clip_(params, found_inf, norm, max_norm)
        return norm.clone()

    def step(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscales if that is still to do, then calls `optimizer.step` unless a gradient is non-finite."""
        if not self.is_enabled():
            return optimizer.step(*args, **kwargs)
        if kwargs.get("closure") is not None or (args and callable(args[0])):
            raise RuntimeError(
                "a closure would hand the optimizer scaled gradients. Call it yourself, then scaler.step(optimizer)."
            )
        record = self._record(optimizer, "step") or self._measure_only(optimizer) or self._unscale(optimizer)
        on_cpu = record.found_inf.is_cpu

        # An optimizer that can skip by itself is told of an overflow through attributes, which spares a GPU the sync.
        attributes: dict[str, object] = {}
        if isinstance(optimizer, UnscalingOptimizer):
            scale = None if record.unscaled else self._loss_scale.state.loss_scale
            check = GradientCheck(scale, torch.ones_like(record.norm), record.found_inf, record.norm)
            attributes = {"_scaler_check": check}
        elif not on_cpu and compat.reads_found_inf(optimizer) and optimizer.state:
            # Not on its first step, when it would create state even for an overflow.
            attributes = {"found_inf": record.found_inf.float(), "grad_scale": getattr(optimizer, "grad_scale", None)}

        skip = False
        if on_cpu or self._skips_on_host or not attributes:
            skip = bool(record.found_inf)
            self._synced = True
        result = None
        if not skip:
            result = _step_with_attributes(optimizer, attributes, *args, **kwargs)
        elif isinstance(optimizer, UnscalingOptimizer):
            optimizer._finish_step(check)
        record.stepped = True
        self._tracker.take_snapshots(record)
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Ends the step, after every optimizer has had its turn. `new_scale` overrides the rule."""
        if not self.is_enabled():
            return
        if new_scale is not None:
            new_scale = scale_rule.as_scale("new_scale", new_scale)
        elif not self._tracker.records:
            raise RuntimeError("no gradients were checked since the last update(). Call step(optimizer) first.")
        results = [(record.found_inf, record.own_norm) for record in self._tracker.records.values() if record.params]
        self._tracker.records.clear()
        synced, self._synced = self._synced, False
        if results:
            self._loss_scale.update(*ops.merge(results), new_scale=new_scale, may_sync=synced)
        elif new_scale is not None:
            self._loss_scale.state.loss_scale.fill_(new_scale)

    @property
    def step_was_skipped(self) -> bool:
        """Whether any optimizer's latest step was skipped. It holds before and after `update`."""
        stepped = [record.found_inf for record in self._tracker.records.values() if record.stepped]
        return any(stepped) if stepped else bool(self._loss_scale.state.found_inf)

    def metrics(self) -> dict[str, float]:
        """The scale, the gradient norm, and the skips in all and in a row, as of the last `update`."""
        return self._loss_scale.metrics(self.is_enabled())

    def get_scale(self) -> float:
        return self._loss_scale.state.loss_scale.item() if self.is_enabled() else 1.0

    def get_growth_factor(self) -> float:
        return self._loss_scale.rule.growth_factor

    def get_backoff_factor(self) -> float:
        return self._loss_scale.rule.backoff_factor

    def get_growth_interval(self) -> int:
        return self._loss_scale.rule.growth_interval

    def set_growth_factor(self, new_factor: float) -> None:
        self._loss_scale.rule = dataclasses.replace(self._loss_scale.rule, growth_factor=new_factor)

    def set_backoff_factor(self, new_factor: float) -> None:
        self._loss_scale.rule = dataclasses.replace(self._loss_scale.rule, backoff_factor=new_factor)

    def set_growth_interval(self, new_interval: int) -> None:
        self._loss_scale.rule = dataclasses.replace(self._loss_scale.rule, growth_interval=new_interval)

    def state_dict(self) -> dict[str, Any]:
        """Plain values, which torch's scaler and `fpmix.scaler_from_dict` load too. Empty if disabled."""
        return self._loss_scale.state_dict() if self.is_enabled() else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the scale, the counters and the settings, saved by this class, by torch's or from JAX."""
        if self.is_enabled():
            self._loss_scale.load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        if self._tracker.records:
            raise RuntimeError("a GradScaler can be pickled only between steps. Call update() first.")
        return {name: value for name, value in vars(self).items() if name not in ("_tracker", "_synced")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(old_names.with_new_attributes("fpmix_torch.GradScaler", state))
        self._tracker = UnscaleTracker()
        self._synced = False

    def _record(self, optimizer: Optimizer, method: str) -> OptimizerRecord | None:
        """What is known of the optimizer's gradients in this step. `method` is the caller, for the error."""
        record = self._tracker.records.get(id(optimizer))
        if record is not None and record.stepped:
            raise RuntimeError(f"{method}() comes after this optimizer's step(). Call update() between steps.")
        return record

    def _found_inf(self, optimizer: Optimizer) -> Tensor | None:
        record = self._tracker.records.get(id(optimizer))
        return None if record is None else record.found_inf

    def _measure_only(self, optimizer: Optimizer) -> OptimizerRecord | None:
        """Leaves the unscaling to an optimizer that does it as it steps, unless a hook would see the gradients."""
        if not isinstance(optimizer, UnscalingOptimizer) or compat.has_step_pre_hooks(optimizer):
            return None
        if not self._loss_scale.placed:
            return None
        return self._tracker.measure(optimizer, self._loss_scale.state.loss_scale)

    def _unscale(self, optimizer: Optimizer, weights: Mapping[Tensor, Tensor] | None = None) -> OptimizerRecord:
        if not self._loss_scale.placed and any(p.grad is not None for p in parameters(optimizer)):
            raise RuntimeError("these gradients are not scaled. Call scaler.scale(loss).backward() first.")
        return self._tracker.unscale(optimizer, self._loss_scale.state.loss_scale, weights)


def _step_with_attributes(optimizer: Optimizer, attributes: dict[str, object], /, *args: Any, **kwargs: Any) -> object:
    """Steps with these attributes set, and takes them back whatever happens."""
    before = {name: vars(optimizer)[name] for name in attributes if name in vars(optimizer)}
    vars(optimizer).update(attributes)
    try:
        return optimizer.step(*args, **kwargs)
    finally:
        for name in attributes:
            delattr(optimizer, name)
        vars(optimizer).update(before)
