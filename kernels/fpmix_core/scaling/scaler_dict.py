"""A scaler as a dict of plain values: a superset of `torch.amp.GradScaler.state_dict()`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from fpmix_kernels.scale_rule import ScalerState, ScaleRule, as_count, as_number, as_scale

FORMAT = 1
METRICS = ("loss_scale", "grad_norm", "skipped_steps", "consecutive_skips")

# The keys that torch documents for its `state_dict`, the one with an underscore too.
_TORCH_KEYS = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")
_RULE_KEYS = tuple(field.name for field in dataclasses.fields(ScaleRule) if field.name != "init_scale")
_COUNTER_KEYS = {
    "growth_tracker": "_growth_tracker",
    "hysteresis_tracker": "_hysteresis_tracker",
    "skipped_steps": "skipped_steps",
    "consecutive_skips": "consecutive_skips",
}


def to_dict(state: ScalerState, rule: ScaleRule) -> dict[str, Any]:
    """`state` may hold Python numbers or either framework's scalars."""
    norm = float(state.grad_norm)
    return {
        "fpmix_format": FORMAT,
        "scale": float(state.loss_scale),
        **{key: getattr(rule, key) for key in _RULE_KEYS},
        **{key: int(getattr(state, field)) for field, key in _COUNTER_KEYS.items()},
        # A NaN would make the dict unequal to itself.
        "grad_norm": math.inf if math.isnan(norm) else norm,
    }


def from_dict(saved: Mapping[str, Any], rule: ScaleRule) -> tuple[ScalerState, ScaleRule]:
    """The saved state, as Python numbers, and the saved rule.

    torch's own dicts lack some settings, which then come from `rule`.
    """
    if not isinstance(saved, Mapping):
        raise TypeError(f"a saved scaler is a dict, not {type(saved).__name__}. Pass a scaler's state_dict().")
    version = as_count("fpmix_format", saved.get("fpmix_format", 0), least=0)
    if version > FORMAT:
        raise ValueError(f"this scaler was saved in format {version}, after {FORMAT}. Upgrade fpmix to load it.")
    required = (*_TORCH_KEYS, *_RULE_KEYS, *_COUNTER_KEYS.values(), "grad_norm") if version else _TORCH_KEYS
    if missing := sorted(set(required) - set(saved)):
        cause = "Pass a scaler's whole state_dict()." if saved else "A disabled scaler saves an empty dict."
        raise ValueError(f"the saved scaler lacks {', '.join(missing)}. {cause}")

    rule = dataclasses.replace(rule, **{key: saved[key] for key in _RULE_KEYS if key in saved})
    values = {"_hysteresis_tracker": rule.hysteresis, **saved}
    counters = {field: as_count(key, values.get(key, 0), least=0) for field, key in _COUNTER_KEYS.items()}
    state = ScalerState(
        loss_scale=as_scale("the saved scale", saved["scale"]),
        found_inf=counters["consecutive_skips"] > 0,
        grad_norm=as_number("grad_norm", saved.get("grad_norm", 0.0)),
        **counters,
    )
    return state, rule
