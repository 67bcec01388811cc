"""One parameter's entry in an Adam's `state`: making it, checking it, and converting it."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fpmix.config import levels
from fpmix_kernels import moments
from fpmix_kernels.formats import dtype_name
from fpmix_kernels.moments import Moments
from fpmix_kernels.portable import adam as portable
from fpmix_torch._ops import namespace as xp

# Float32 moments have torch's names. Codes have others, so that torch's Adam cannot take them for moments.
_FLOAT_KEYS = ("exp_avg", "exp_avg_sq")
_CODED_KEYS = ("m_codes", "v_codes", "m_scale", "v_scale")

State = dict[str, Tensor]


def moments_of(state: Mapping[str, Tensor]) -> Moments:
    return Moments(*[state[key] for key in (_CODED_KEYS if "v_codes" in state else _FLOAT_KEYS)])


def _as_state(step: Any, arrays: Any) -> State:
    keys = _FLOAT_KEYS if arrays[2] is None else _CODED_KEYS
    return {"step": step, **dict(zip(keys, arrays, strict=False))}


@functools.lru_cache(maxsize=4096)
def _layout(shape: tuple[int, ...], level: levels.Level) -> dict[str, Any]:
    """The shape and dtype of each entry."""
    arrays = [x and (x[0], getattr(torch, x[1])) for x in moments.layout(shape, levels.v_dtype(level, shape))]
    return _as_state(((), torch.int32), arrays)


def initial(weight: Tensor, level: levels.Level) -> State:
    return {key: weight.new_zeros(shape, dtype=dtype) for key, (shape, dtype) in _layout(weight.shape, level).items()}


def is_ready(state: Mapping[str, Any], weight: Tensor, level: levels.Level) -> bool:
    """Whether the kernel can take `state` as it is."""
    device = weight.device
    for key, (shape, dtype) in _layout(weight.shape, level).items():
        x = state.get(key)
        if (
            not isinstance(x, Tensor)
            or x.dtype is not dtype
            or x.shape != shape
            or x.device != device
            or not x.is_contiguous()
        ):
            return False
    return True


def check(state: Mapping[str, Any], weight: Tensor, level: levels.Level, number: int) -> None:
    """Raises unless `placed` would make `state` ready."""
    expected = _layout(weight.shape, level)
    actual = {key: (tuple(x.shape), x.dtype) for key, x in state.items() if isinstance(x, Tensor)}
    if actual != expected:
        raise ValueError(
            f"the state of parameter {number} is {actual}, but its shape and opt_level need {expected}. "
            "Use the model and opt_level that it was made with; initialize converts between levels."
        )


def placed(state: Mapping[str, Any], weight: Tensor) -> State:
    """A copy, contiguous and on the weight's device."""
    return {key: x.to(weight.device, memory_format=torch.contiguous_format, copy=True) for key, x in state.items()}


def check_convertible(state: Mapping[str, Any], weight: Tensor, number: int) -> None:
    """For the state of torch's Adam, or of ours at another level."""
    keys = _CODED_KEYS if "v_codes" in state else _FLOAT_KEYS
    if set(state) != {"step", *keys} or any(state[key].shape != weight.shape for key in keys[:2]):
        found = {key: tuple(getattr(x, "shape", ())) for key, x in state.items()}
        raise ValueError(
            f"the state of parameter {number} is {found}, not Adam's for shape {tuple(weight.shape)}. "
            "Load the state of an Adam or AdamW, without amsgrad, over the same parameters."
        )


def converted(state: Mapping[str, Any], weight: Tensor, level: levels.Level) -> State:
    step = torch.as_tensor(state["step"]).to(weight.device, torch.int32, copy=True)
    found = Moments(*[x if x is None else x.to(weight.device) for x in moments_of(state)])
    v_dtype = levels.v_dtype(level, weight.shape)
    if found.v_scale is None or dtype_name(found.v.dtype) != v_dtype:
        m, v = portable.decode(xp, found)
        found = portable.encode(xp, m.float(), v.float(), v_dtype)
    return placed(_as_state(step, found), weight)
