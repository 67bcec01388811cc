"""One parameter's entry in an Adam's `state`: making it, checking it, and converting it."""

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from fpmix_core.optim import levels
from fpmix_kernels import moments
from fpmix_kernels.arrays import Shape
from fpmix_kernels.backends.portable import adam as portable
from fpmix_kernels.formats import dtype_name
from fpmix_kernels.moments import Moments
from fpmix_torch._backends import namespace as xp
from fpmix_torch._ops import shards

# Float32 moments have torch's names. Codes have others, so that torch's Adam cannot take them for moments.
_FLOAT_KEYS = ("exp_avg", "exp_avg_sq")
_CODED_KEYS = ("m_codes", "v_codes", "m_scale", "v_scale")
_floats, _coded = operator.itemgetter(*_FLOAT_KEYS), operator.itemgetter(*_CODED_KEYS)

State = dict[str, Tensor]

_Entry = TypeVar("_Entry")


def moments_of(state: Mapping[str, Tensor]) -> Moments:
    return Moments(*(_coded if "v_codes" in state else _floats)(state))


def _present(arrays: Moments[_Entry]) -> list[_Entry]:
    """Both moments, and their scales if they have any."""
    return [x for x in arrays if x is not None]


def _as_state(step: _Entry, arrays: list[_Entry]) -> dict[str, _Entry]:
    keys = _FLOAT_KEYS if len(arrays) == len(_FLOAT_KEYS) else _CODED_KEYS
    return {"step": step, **dict(zip(keys, arrays, strict=True))}


@functools.lru_cache(maxsize=4096)
def _layout(shape: tuple[int, ...], level: levels.Level) -> dict[str, tuple[Shape, torch.dtype]]:
    """The shape and dtype of each entry."""
    arrays = _present(moments.layout(shape, levels.v_dtype(level, shape)))
    return _as_state(((), torch.int32), [(size, getattr(torch, dtype)) for size, dtype in arrays])


def check_shards(weight: Tensor, level: levels.Level) -> None:
    """A block that shares a scale must lie on one rank."""
    if shards.is_distributed(weight) and levels.v_dtype(level, weight.shape) != "float32":
        leading, axes = moments.leading_axes(weight.shape), set(shards.split_axes(weight).values())
        whole, part = (math.prod(x.shape[leading:]) for x in (weight, shards.local(weight)))
        if max(axes, default=0) > leading or (leading in axes and (not part or whole % part or part % moments.BLOCK)):
            raise ValueError(
                f"a parameter of shape {tuple(weight.shape)} is sharded within its rows' blocks of {moments.BLOCK} "
                "values. Shard its first axis, or give it a group with opt_level='O1'."
            )


def initial(weight: Tensor, level: levels.Level) -> State:
    part, v_dtype = shards.local(weight), levels.v_dtype(level, weight.shape)
    arrays = moments.layout(part.shape, v_dtype, moments.leading_axes(weight.shape))
    zeros = [part.new_zeros(shape, dtype=getattr(torch, dtype)) for shape, dtype in _present(arrays)]
    return _joined(part.new_zeros((), dtype=torch.int32), zeros, weight)


def _joined(step: Tensor, parts: list[Tensor], weight: Tensor) -> State:
    """The state from this rank's part of each array."""
    wholes = _present(moments.layout(weight.shape, dtype_name(parts[1].dtype)))
    arrays = [shards.joined(x, weight, shape) for x, (shape, _) in zip(parts, wholes, strict=True)]
    return _as_state(step, arrays)


def _parts(state: Mapping[str, Any], weight: Tensor) -> Moments:
    return Moments(*[x if x is None else shards.part_of(x, weight).to(weight.device) for x in moments_of(state)])


def _copied(step: Tensor | float, parts: Moments, weight: Tensor) -> State:
    step = torch.as_tensor(step).to(weight.device, torch.int32, copy=True)
    return _joined(step, [x.clone(memory_format=torch.contiguous_format) for x in _present(parts)], weight)


def is_ready(state: Mapping[str, Any], weight: Tensor, level: levels.Level) -> bool:
    """Whether the kernel can take `state` as it is."""
    device, layout = weight.device, shards.layout(weight)
    for key, (shape, dtype) in _layout(weight.shape, level).items():
        x = state.get(key)
        if (
            not isinstance(x, Tensor)
            or x.dtype is not dtype
            or x.shape != shape
            or x.device != device
            or not x.is_contiguous()
            or (layout is not None and key != "step" and shards.layout(x) != layout)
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
    """A copy, contiguous, and on the weight's device and ranks."""
    return _copied(state["step"], _parts(state, weight), weight)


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
    found, v_dtype = _parts(state, weight), levels.v_dtype(level, weight.shape)
    if found.v_scale is None or dtype_name(found.v.dtype) != v_dtype:
        m, v = portable.decode(xp, found)
        found = portable.encode(xp, m.float(), v.float(), v_dtype, moments.leading_axes(weight.shape))
    return _copied(state["step"], found, weight)
