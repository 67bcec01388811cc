"""Turns the records into a policy and a loss scale."""

import dataclasses
import glob
import math
from typing import Any, NamedTuple

from fpmix_core.audit.records import ROLES, Record, Records, Statistics, largest
from fpmix_core.audit.report import Audit, Row
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.recipe import Recipe
from fpmix_kernels.scale_rule import ScaleRule, as_number

_FP16_MAX = 65504.0


class Limits(NamedTuple):
    threshold: float
    headroom: float

    @classmethod
    def checked(cls, threshold: Any, headroom: Any) -> "Limits":
        limits = cls(as_number("threshold", threshold), as_number("headroom", headroom))
        if not math.isfinite(limits.threshold):
            raise ValueError(f"threshold is a signal-to-noise ratio in decibels, such as 20, not {threshold}.")
        if not 1 <= limits.headroom < math.inf:
            raise ValueError(f"headroom is a factor of at least 1, such as 4, not {headroom}.")
        return limits


def advise(records: Records, target: Policy, limits: Limits, loss: float, first_nonfinite: str | None) -> Audit:
    measured = [record for record in records.values() if record.tallies]
    if not measured:
        raise ValueError("the loss runs no product that a policy would govern. It must call the model that is given.")
    scale = _loss_scale([record for record in measured if record.compute == "fp16"], limits)
    found = {record: _row(record, limits, scale) for record in measured}
    for record in measured:
        for sources, amax in record.later.items():
            if amax * limits.headroom > _FP16_MAX and not any(found[source].advice for source in sources):
                found[record] = found[record]._replace(
                    advice="fp32", reason=f"what follows it in fp16 reaches {amax:.2g}"
                )
    rows = tuple(found.values())
    changed = {row.path: row.advice for row in rows if row.advice}
    activations = changed.pop(None, target.activations)
    rules = (*((glob.escape(path), advice) for path, advice in changed.items() if path), *target.rules)
    # No rule can mend a weight, or its gradient, that is stored as fp16.
    stored = [max(r.tallies["w"].amax, r.gradient_amax * scale) for r in measured if r.path]
    param = None if target.param == "fp16" and max(stored, default=0) * limits.headroom > _FP16_MAX else target.param
    policy = dataclasses.replace(target, param=param, activations=activations, rules=rules)
    return Audit(rows, loss, scale, first_nonfinite, policy)


def _loss_scale(records: list[Record], limits: Limits) -> float:
    """The largest power of two among those that leave the most products in fp16."""
    if not any("dy" in record.tallies or record.gradient_amax for record in records):
        return 1.0
    scales = [2.0**k for k in range(int(math.log2(ScaleRule.max_scale)), -1, -1)]
    # An overflow of gradients costs a step, so a scale that causes one comes last among its equals.
    rows = {scale: [_row(record, limits, scale) for record in records] for scale in scales}
    return min(
        scales,
        key=lambda s: (sum(bool(row.advice) for row in rows[s]), sum(row.reason == _GRADIENTS for row in rows[s])),
    )


_GRADIENTS = "its gradients are near or beyond fp16's largest value"


def _row(record: Record, limits: Limits, scale: float) -> Row:
    found: dict[str, Statistics] = {}
    for role, tally in record.tallies.items():
        in_fp16 = role == "dy" and record.compute == "fp16"
        found[role] = (
            tally.in_fp16(scale) if in_fp16 else tally.by_row() if role in ("x", "output") else tally.as_whole()
        )
    reason = None if record.compute == "fp32" else _reason(record, found, limits, scale)
    advice = None
    if reason:
        # bf16 has 24 dB more than e4m3.
        advice = "bf16" if isinstance(record.compute, Recipe) and limits.threshold < 50 else "fp32"
    arrays = found["x"], found["w"], found["output"], found.get("dy")
    return Row(record.operation, record.path, record.module, str(record.compute), *arrays, advice, reason)


def _reason(record: Record, found: dict[str, Statistics], limits: Limits, scale: float) -> str | None:
    """Why the product needs more precision. More would not mend what is non-finite in float32."""
    finite = {role: found[role] for role in ROLES if role in found and math.isfinite(found[role].amax)}
    if record.compute == "fp16":
        for role, statistics in finite.items():
            if role != "dy" and statistics.amax * limits.headroom > _FP16_MAX:
                return f"{role} {'overflows' if statistics.amax > _FP16_MAX else 'is near overflow in'} fp16"
        gradient = largest(record.gradient_amax, finite["dy"].amax if "dy" in finite else 0)
        if _FP16_MAX < gradient * scale * limits.headroom < math.inf:
            return _GRADIENTS
    if not math.isfinite(found["output"].amax):
        return None
    role = min(finite, key=lambda role: finite[role].snr)
    return f"{role} has {finite[role].snr:.0f} dB" if finite[role].snr < limits.threshold else None
