"""Unscales each optimizer's gradients, and remembers until the step's end which ones are done."""

import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fpmix_torch._ops import scaling as ops
from fpmix_torch._ops.shards import local
from fpmix_torch._scaling import gradients
from fpmix_torch._state.fp8_gradient import StandIn


@dataclasses.dataclass
class Entry:
    """One optimizer's part in the current step."""

    params: list[Tensor]
    """Those that had a gradient."""
    found_inf: Tensor
    norm: Tensor
    own_norm: Tensor
    """The norm without the gradients that an earlier entry has counted."""
    unscaled: bool = True
    stepped: bool = False
    backwards: int = 0
    stamps: list[tuple[Any, int] | None] = dataclasses.field(default_factory=list)


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[int, Entry] = {}
        self.backwards = 0

    def count_backward(self, _: Tensor | None = None) -> None:
        """A hook for scaled losses."""
        self.backwards += 1

    def unscale(self, optimizer: Any, scale: Tensor, weights: Mapping[Tensor, Tensor] | None = None) -> Entry:
        """`weights` maps a master to the half-precision weight that holds its scaled gradient."""
        weights = weights or {}
        params = [p for p in parameters(optimizer) if weights.get(p, p).grad is not None]
        done = self._already_unscaled(params) if self.entries else {}
        fresh = [p for p in params if p not in done] if done else params
        if weights:
            found_inf, norm = _unscale_into_masters(fresh, weights, scale)
        else:
            grads = gradients.of(fresh)
            _refuse_fp16(grads)
            found_inf, norm = gradients.unscale_(grads, scale)

        entry = Entry(params, found_inf, norm, norm)
        if done:
            # The earlier flags count too: clipping by value may have hidden an overflow since.
            earlier = [(e.found_inf, torch.zeros_like(norm)) for e in {id(e): e for e in done.values()}.values()]
            again = gradients.measure(gradients.of(done))
            entry.found_inf, entry.norm = ops.merge([(found_inf, norm), again, *earlier])
        self.entries[id(optimizer)] = entry
        self.stamp(entry)
        return entry

    def check(self, optimizer: Any, scale: Tensor) -> Entry | None:
        """Judges the gradients but leaves them scaled. `None` if some are unscaled already."""
        params = [p for p in parameters(optimizer) if p.grad is not None]
        if self.entries and self._already_unscaled(params):
            return None
        found_inf, norm = gradients.measure(gradients.of(params), scale)
        entry = self.entries[id(optimizer)] = Entry(params, found_inf, norm, norm, unscaled=False)
        return entry

    def stamp(self, entry: Entry) -> None:
        """Notes the entry's gradients as they now are, to tell later whether backward has added to them."""
        entry.backwards = self.backwards
        grads = [p.grad for p in entry.params]
        entry.stamps = [None if g is None else (weakref.ref(g), local(g)._version) for g in grads]

    def _already_unscaled(self, params: list[Tensor]) -> dict[Tensor, Entry]:
        wanted = set(params)
        done = {}
        for entry in self.entries.values():
            for p, stamp in zip(entry.params, entry.stamps, strict=False):
                if entry.unscaled and p in wanted and p.grad is not None:
                    untouched = stamp is not None and stamp[0]() is p.grad and stamp[1] == local(p.grad)._version
                    if untouched or entry.backwards == self.backwards:
                        done[p] = entry
        return done


def _unscale_into_masters(params: list[Tensor], weights: Mapping[Tensor, Tensor], scale: Tensor) -> Any:
    grads: list[Any] = [weights.get(p, p).grad for p in params]
    grads = [g.widened() if isinstance(g, StandIn) else g for g in grads]
    grads = [g.float() if g.is_sparse and p in weights else g for p, g in zip(params, grads, strict=True)]
    out = [torch.empty_like(p) if p in weights and not g.is_sparse else g for p, g in zip(params, grads, strict=True)]
    _refuse_fp16(out)
    unscaled, found_inf, norm = ops.unscale_(grads, scale, out=out)
    for p, grad in zip(params, unscaled, strict=True):
        p.grad = grad
    return found_inf, norm


def _refuse_fp16(grads: list[Any]) -> None:
    if torch.float16 in [getattr(g, "dtype", None) for g in grads]:
        raise ValueError(
            "this optimizer has fp16 parameters, whose unscaled gradients would underflow. Keep the parameters in "
            "float32, let fpmix_torch.configure or initialize set them up, or use fpmix_torch.AdamW with "
            "scaler.step alone: it unscales in float32, and clips by its max_norm."
        )


def parameters(optimizer: Any) -> list[Tensor]:
    """Each of the optimizer's parameters, once."""
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"expected an optimizer, not {type(optimizer).__name__}. For bare tensors, use TensorScaler.")
    return list({id(p): p for group in optimizer.param_groups for p in group["params"]}.values())
