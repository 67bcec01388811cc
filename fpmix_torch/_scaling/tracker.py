"""Unscales each optimizer's gradients, and remembers until the step's end which ones are done."""

import dataclasses
import weakref
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from fpmix_torch._compat.tensors import version
from fpmix_torch._ops import scaling as ops
from fpmix_torch._ops.shards import local
from fpmix_torch._state import gradients
from fpmix_torch._state.fp8_gradient import StandIn
from fpmix_torch._state.optimizers import parameters

# A gradient, and its count of in-place changes.
_Snapshot = tuple[weakref.ref[Tensor], int]


@dataclasses.dataclass
class OptimizerRecord:
    """One optimizer's part in the current step."""

    params: list[Tensor]
    """Those that had a gradient."""
    found_inf: Tensor
    norm: Tensor
    own_norm: Tensor
    """The norm without the gradients that an earlier record has counted."""
    unscaled: bool = True
    stepped: bool = False
    backward_count: int = 0
    """The tracker's count when the snapshots were taken."""
    snapshots: list[_Snapshot | None] = dataclasses.field(default_factory=list)


class UnscaleTracker:
    """Sees to it that a gradient is unscaled once, even if its parameter is in two optimizers."""

    def __init__(self) -> None:
        self.records: dict[int, OptimizerRecord] = {}
        """By the optimizer's `id`."""
        self.backward_count = 0

    def count_backward(self, _: Tensor | None = None) -> None:
        """A hook for scaled losses."""
        self.backward_count += 1

    def unscale(
        self, optimizer: Optimizer, scale: Tensor, weights: Mapping[Tensor, Tensor] | None = None
    ) -> OptimizerRecord:
        """`weights` maps a master to the half-precision weight that holds its scaled gradient."""
        weights = weights or {}
        params = [p for p in parameters(optimizer) if weights.get(p, p).grad is not None]
        done = self._already_unscaled(params) if self.records else {}
        scaled = [p for p in params if p not in done] if done else params
        if weights:
            found_inf, norm = _unscale_into_masters(scaled, weights, scale)
        else:
            grads = gradients.of(scaled)
            _refuse_fp16(grads)
            found_inf, norm = gradients.unscale_(grads, scale)

        record = OptimizerRecord(params, found_inf, norm, own_norm=norm)
        if done:
            results = [(found_inf, norm), gradients.measure(gradients.of(done))]
            # The earlier flags count too: clipping by value may have hidden an overflow since.
            earlier = {id(other): other for other in done.values()}
            results += [(other.found_inf, torch.zeros_like(norm)) for other in earlier.values()]
            record.found_inf, record.norm = ops.merge(results)
        self.records[id(optimizer)] = record
        self.take_snapshots(record)
        return record

    def measure(self, optimizer: Optimizer, scale: Tensor) -> OptimizerRecord | None:
        """Checks the gradients but leaves them scaled. `None` if some are unscaled already."""
        params = [p for p in parameters(optimizer) if p.grad is not None]
        if self.records and self._already_unscaled(params):
            return None
        found_inf, norm = gradients.measure(gradients.of(params), scale)
        record = OptimizerRecord(params, found_inf, norm, own_norm=norm, unscaled=False)
        self.records[id(optimizer)] = record
        return record

    def take_snapshots(self, record: OptimizerRecord) -> None:
        """Notes the record's gradients as they now are, to tell later whether backward has added to them."""
        record.backward_count = self.backward_count
        if not record.unscaled:
            return  # No other optimizer will take its gradients for done.
        grads = [p.grad for p in record.params]
        record.snapshots = [None if grad is None else (weakref.ref(grad), version(local(grad))) for grad in grads]

    def _already_unscaled(self, params: list[Tensor]) -> dict[Tensor, OptimizerRecord]:
        """Those whose gradient an earlier optimizer has unscaled, and no backward has renewed."""
        wanted = set(params)
        done = {}
        for record in self.records.values():
            if not record.unscaled:
                continue
            no_backward_since = record.backward_count == self.backward_count
            for p, snapshot in zip(record.params, record.snapshots, strict=True):
                if p in wanted and p.grad is not None and (no_backward_since or _is_unchanged(p.grad, snapshot)):
                    done[p] = record
        return done


def _is_unchanged(grad: Tensor, snapshot: _Snapshot | None) -> bool:
    if snapshot is None:
        return False
    reference, old_version = snapshot
    return reference() is grad and version(local(grad)) == old_version


def _unscale_into_masters(
    params: list[Tensor], weights: Mapping[Tensor, Tensor], scale: Tensor
) -> gradients.FlagAndNorm:
    """A master gets a float32 gradient of its own. Any other parameter's is unscaled in place."""
    grads, targets = [], []
    for p in params:
        grad = weights.get(p, p).grad
        assert grad is not None
        if isinstance(grad, StandIn):
            grad = grad.widened()
        if p not in weights:
            target = grad
        elif grad.is_sparse:
            target = grad = grad.float()
        else:
            target = torch.empty_like(p)
        grads.append(grad)
        targets.append(target)
    _refuse_fp16(targets)
    unscaled, found_inf, norm = ops.unscale_(grads, scale, out=targets)
    for p, grad in zip(params, unscaled, strict=True):
        p.grad = grad
    return found_inf, norm


def _refuse_fp16(grads: Sequence[gradients.Gradient]) -> None:
    if torch.float16 in [getattr(grad, "dtype", None) for grad in grads]:
        raise ValueError(
            "this optimizer has fp16 parameters, whose unscaled gradients would underflow. Keep the parameters in "
            "float32, let fpmix_torch.configure or initialize set them up, or use fpmix_torch.AdamW with "
            "scaler.step alone: it unscales in float32, and clips by its max_norm."
        )
