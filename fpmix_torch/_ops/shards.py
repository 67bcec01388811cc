"""DTensors: a kernel runs on this rank's part, and the ranks then exchange what they found."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Spread(NamedTuple):
    """The ranks that hold different parts of a tensor."""

    mesh: Any
    axes: tuple[int, ...]

    def gathered(self, values: Tensor) -> Tensor:
        """Every rank's vector, as rows in the same order for all."""
        rows = values[None].to(self.mesh.device_type)
        for axis in self.axes:
            parts = [torch.empty_like(rows) for _ in range(self.mesh.size(axis))]
            dist.all_gather(parts, rows, self.mesh.get_group(axis))
            rows = torch.cat(parts)
        return rows.to(values.device)


def is_distributed(x: Any) -> bool:
    return type(x) is not Tensor and hasattr(x, "device_mesh")


def local(x: Any) -> Any:
    return x.to_local() if is_distributed(x) else x


def spread(x: Any) -> Spread | None:
    """`None` if this rank holds all of `x`."""
    if not is_distributed(x):
        return None
    if any(placement.is_partial() for placement in x.placements):
        raise ValueError(
            "a gradient is a DTensor that still awaits its sum over ranks. Finish it first:\n"
            "    p.grad = p.grad.redistribute(placements=p.placements)"
        )
    axes = tuple(axis for axis, placement in enumerate(x.placements) if not placement.is_replicate())
    return Spread(x.device_mesh, axes) if axes else None


def layout(x: Any) -> Any:
    return (x.device_mesh, x.placements) if is_distributed(x) else None


def joined(part: Tensor, like: Any, shape: Any = None) -> Tensor:
    """This rank's part as a tensor that is distributed as `like` is, and has its shape or this one."""
    if not is_distributed(like):
        return part
    outline = torch.empty(like.shape if shape is None else shape, device="meta")
    from torch.distributed.tensor import DTensor

    # `from_local` would move an offloaded part to the mesh's device.
    on_meta = DTensor.from_local(part.to("meta"), *layout(like), shape=outline.shape, stride=outline.stride())
    return DTensor(part, on_meta._spec, requires_grad=part.requires_grad)


def whole(x: Any) -> Tensor:
    if not is_distributed(x):
        return x
    # Neither gloo nor NCCL sends int16.
    return x.to(x.device_mesh.device_type, torch.int32 if x.dtype == torch.int16 else x.dtype).full_tensor().to(x.dtype)


def part_of(x: Tensor, like: Any) -> Tensor:
    """The part of `x` that goes with this rank's part of `like`."""
    if layout(x) == layout(like):
        return local(x)
    if not is_distributed(like):
        return whole(x)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole(x), *layout(like), src_data_rank=None).to_local()


def first_element(x: Any) -> int:
    """The number of this rank's first value, counting shard by shard. Split along axis 0, that is its index."""
    first, shape = 0, list(x.shape)
    for axis, placement in enumerate(x.placements):
        if not placement.is_replicate():
            size = shape[placement.dim]
            each = -(-size // x.device_mesh.size(axis))
            shape[placement.dim] = before = min(each * x.device_mesh.get_local_rank(axis), size)
            first += math.prod(shape)
            shape[placement.dim] = min(each, size - before)
    return first
