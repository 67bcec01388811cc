"""`unscale`, `unscale_` and `update_scale` for torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fpmix_kernels import scale_rule
from fpmix_kernels.backends.portable import scaling as portable
from fpmix_kernels.backends.selection import Work
from fpmix_kernels.scale_rule import COUNTERS, STATE_DTYPES, ScalerState, ScaleRule
from fpmix_torch._backends import layout, native, native_scaling, pallas
from fpmix_torch._backends import namespace as xp
from fpmix_torch._ops.leaves import Leaves

Tensors = list[Tensor]


def unscale(
    grads: Any, scale: Any, *, add_to: Any = None, add_scale: Any = 1.0, backend: str | None = None
) -> tuple[Any, Tensor, Tensor]:
    """Computes `grads / scale + add_to / add_scale` over a whole list or tree, in one pass.

    Half-precision tensors come back as float32; `None` and integer tensors pass through.

    Returns:
        The new tensors, whether any of their values is non-finite, and their L2 norm.
    """
    leaves = Leaves(grads)
    results = list(leaves.tensors)

    def run(members: Any, grads: Tensors, scale: Tensor, add_to: Tensors, add_scale: Tensor) -> Any:
        differentiated = torch.is_grad_enabled() and any(
            map(native.may_require_grad, (*grads, *add_to, scale, add_scale))
        )
        obstacle = "it has no derivative; call it under torch.no_grad()" if differentiated else None
        if (name := _chosen(backend, grads, scale, obstacle)) != "portable":
            tensors, *verdict = (pallas if name == "pallas" else native_scaling).unscale(
                grads, scale, add_to, add_scale
            )
        else:
            tensors = portable.unscale(xp, grads, scale, add_to or None, add_scale)
            verdict = list(portable.measure(xp, tensors, scale))
        for i, tensor in zip(members, tensors, strict=True):
            results[i] = tensor
        return verdict

    found_inf, norm = _on_each_device(run, leaves, scale, add_to, add_scale)
    return leaves.rebuild(results), found_inf, norm


def unscale_(
    grads: Any, scale: Any, *, add_to: Any = None, add_scale: Any = 1.0, out: Any = None, backend: str | None = None
) -> tuple[Any, Tensor, Tensor]:
    """`unscale` in place, or into the tensors of `out`. Returns those, the flag and the norm.

    What is written must be float32, or bfloat16, which is rounded: float16 would underflow. To
    accumulate, pass the same tensors as `add_to` and `out`.
    """
    with torch.no_grad():
        leaves = Leaves(grads)
        targets = leaves if out is None else leaves.matching(out, "out")
        if torch.float16 in [x.dtype for x in targets.tensors]:
            raise TypeError(
                "unscaling into float16 would flush small gradients to zero. "
                "Convert them to float32 first, or give ops.unscale_ float32 tensors as out=."
            )
        if (out is not None or add_to is not None) and any(map(layout.is_expanded, targets.tensors)):
            raise ValueError("an expanded tensor cannot hold the result. Make it contiguous() first.")

        def run(members: Any, grads: Tensors, scale: Tensor, add_to: Tensors, add_scale: Tensor) -> Any:
            written = grads if out is None else [targets.tensors[i] for i in members]
            if (name := _chosen(backend, grads, scale)) == "native":
                return native_scaling.unscale_(written, [] if out is None else grads, scale, add_to, add_scale)
            if name == "pallas":
                results = pallas.unscale(grads, scale, add_to, add_scale)[0]
            else:
                results = portable.unscale(xp, grads, scale, add_to or None, add_scale)
            for target, result in zip(written, results, strict=True):
                layout.write(target, result)
            return portable.measure(xp, written, scale)

        found_inf, norm = _on_each_device(run, leaves, scale, add_to, add_scale)
        targets.commit()
    return targets.tree, found_inf, norm


def _chosen(backend: str | None, grads: Tensors, scale: Tensor, obstacle: str | None = None) -> str:
    name = native.chosen(backend, scale.device, Work("unscale"), obstacle)
    if name == "pallas" and any([g.dtype == torch.float64 for g in grads]):
        native.chosen(backend, scale.device, Work("unscale"), "it takes no float64")
    return name


def measure(grads: Tensors, scale: Any = 1.0, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """The flag and norm that `unscale` would give, for one read and no write."""

    def run(members: Any, grads: Tensors, scale: Tensor, _: Any, one: Tensor) -> Any:
        if native.chosen(backend, scale.device, Work("measure")) == "native":
            return native_scaling.unscale_([], grads, scale, [], one)
        # One at a time, so that the unscaled copies take little room.
        return merge(
            [
                portable.measure(xp, portable.unscale(xp, part, scale, None, one), scale)
                for part in [[g] for g in grads] or [[]]
            ]
        )

    with torch.no_grad():
        return _on_each_device(run, Leaves(grads), scale, None, 1.0)


def merge(verdicts: list[Any]) -> tuple[Tensor, Tensor]:
    """One flag and norm from several pairs of them, on the first pair's device."""
    device = verdicts[0][0].device
    return portable.merge(xp, [v[0].to(device) for v in verdicts], [v[1].to(device) for v in verdicts])


def update_scale(state: ScalerState, found_inf: Any, rule: ScaleRule, *, backend: str | None = None) -> ScalerState:
    """The state after a step that was clean, or skipped if `found_inf`. `grad_norm` is kept."""
    arguments = scale_rule.kernel_arguments(rule)
    scale_rule.check_state(state)
    state = as_tensors(state, state.loss_scale.device if isinstance(state.loss_scale, Tensor) else "cpu")
    device = state.loss_scale.device
    found_inf = as_scalar("found_inf", found_inf, torch.bool, device)
    if native.chosen(backend, device, Work("update_scale")) == "portable":
        return portable.update_scale(xp, state, found_inf, **arguments)
    counters = torch.stack([getattr(state, name) for name in COUNTERS])
    scale, counters = native_scaling.update_scale(state.loss_scale, counters, found_inf, *arguments.values())
    counted = dict(zip(COUNTERS, counters.unbind(), strict=True))
    return scale_rule.replaced(state, loss_scale=scale, found_inf=found_inf, **counted)


def as_tensors(state: ScalerState, device: Any) -> ScalerState:
    fields = zip(ScalerState._fields, state, STATE_DTYPES, strict=True)
    return ScalerState(*[as_scalar(name, x, getattr(torch, dtype), device) for name, x, dtype in fields])


def as_scalar(name: str, value: Any, dtype: torch.dtype, device: Any) -> Tensor:
    if isinstance(value, int | float):
        return torch.full((), value, dtype=dtype, device=device)
    value = torch.as_tensor(value, dtype=dtype, device=device)
    if value.numel() != 1:
        raise ValueError(f"{name} must be a scalar, not of shape {tuple(value.shape)}. For a batch, use vmap.")
    return value.reshape(()) if value.ndim else value


def as_scale(name: str, value: Any, device: torch.device) -> Tensor:
    value = value if isinstance(value, Tensor) else scale_rule.as_divisor(name, value)
    return as_scalar(name, value, torch.float32, device)


def _on_each_device(
    run: Callable[..., Any], leaves: Leaves, scale: Any, add_to: Any, add_scale: Any
) -> tuple[Tensor, Tensor]:
    """Calls `run(positions, grads, scale, add_to, add_scale)` per device, and merges what it returns.

    Where the gradients are shards, the merge takes in the other ranks.
    """
    scale_rule.check_add_scale(add_to, add_scale)
    grads = leaves.tensors
    addends = [] if add_to is None else leaves.matching(add_to, "add_to").tensors
    groups: dict[Any, Any] = {}
    if all([g.is_cpu for g in grads]) and not any(leaves.spreads):
        device = scale.device if not grads and isinstance(scale, Tensor) else torch.device("cpu")
        groups[device, None] = range(len(grads))
    else:
        for i, grad in enumerate(grads):
            groups.setdefault((grad.device, leaves.spreads[i] if leaves.spreads else None), []).append(i)
    verdicts = []
    for (device, spread), members in groups.items():
        scales = as_scale("scale", scale, device), as_scale("add_scale", add_scale, device)
        chosen = [[xs[i] for i in members] if xs and len(groups) > 1 else xs for xs in (grads, addends)]
        found_inf, norm = run(members, chosen[0], scales[0], chosen[1], scales[1])
        if spread is not None:
            flags, norms = spread.gathered(torch.stack([found_inf.float(), norm.detach()])).T
            found_inf, norm = portable.merge(xp, (flags != 0).unbind(), norms.unbind())
        verdicts.append((found_inf, norm))
    return merge(verdicts)
