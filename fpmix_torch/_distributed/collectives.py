"""The FP8 collectives over `torch.distributed`, and as the hooks of DDP and FSDP2."""

import types
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from fpmix_kernels import wire
from fpmix_torch._backends import namespace as xp
from fpmix_torch._compat.tensors import foreach_copy_
from fpmix_torch._ops import shards
from fpmix_torch._ops.fp8 import check_tensors, dequantize, quantize
from fpmix_torch._ops.scaling import unscale

_OPS = types.SimpleNamespace(quantize=quantize, dequantize=dequantize, unscale=unscale)


def all_reduce(x: Tensor, group: dist.ProcessGroup | None = None, *, op: str = "sum") -> Tensor:
    """The "sum" or "mean" of every rank's `x`, as a new tensor with the same bits on all."""
    return _ranks(group).all_reduce([_checked(x)], op)[0]


def reduce_scatter(x: Tensor, group: dist.ProcessGroup | None = None, *, op: str = "sum") -> Tensor:
    """This rank's share, along the first axis, of the "sum" or "mean" of every rank's `x`."""
    return _ranks(group).reduce_scatter(_checked(x), op)


def all_gather(x: Tensor, group: dist.ProcessGroup | None = None) -> Tensor:
    """Every rank's `x`, rounded to FP8 and joined along the first axis."""
    return _ranks(group).all_gather(_checked(x))


def ddp_hook(group: dist.ProcessGroup | None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Averages DDP's gradients in FP8: `model.register_comm_hook(None, ddp_hook)`, or with DDP's process group."""
    buffer = _checked(bucket.buffer())
    parts = buffer.split([p.numel() for p in bucket.parameters()])
    # In turn, not in callbacks: those could start two buckets' collectives in different orders on two ranks.
    foreach_copy_(parts, _ranks(group).all_reduce(parts, "mean"))
    done: torch.futures.Future[Tensor] = torch.futures.Future(devices=[] if buffer.is_cpu else [buffer.device])
    done.set_result(buffer)
    return done


class FsdpCollective:
    """What FSDP2 takes as a custom all-gather or, when it passes an `op`, as a custom reduce-scatter."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup | None,
        op: object = None,
        async_op: bool = False,
    ) -> None:
        if op is None:
            output_tensor.copy_(all_gather(input_tensor, group))
        elif op in (dist.ReduceOp.AVG, dist.ReduceOp.SUM):
            output_tensor.copy_(reduce_scatter(input_tensor, group, op="mean" if op == dist.ReduceOp.AVG else "sum"))
        else:
            raise ValueError(
                "FP8 reduction takes no divide factor. Scale the loss instead, or use reduce_dtype='fp32'."
            )


def _checked(x: Tensor) -> Tensor:
    check_tensors(x=x)
    if shards.is_distributed(x):
        raise TypeError("x is a DTensor. Pass this rank's part of it: x.to_local().")
    return x.detach()


def _ranks(group: dist.ProcessGroup | None) -> wire.Ranks:
    count = dist.get_world_size(group)
    if count < 1:
        raise ValueError("this process is not in that group. Call the collective only on the group's ranks.")

    def exchange(rows: Tensor) -> Tensor:
        received = torch.empty_like(rows)
        dist.all_to_all_single(received, rows, group=group)
        return received

    def gather(row: Tensor) -> Tensor:
        rows = row.new_empty(count, row.shape[1])
        dist.all_gather(list(rows.unbind()), row[0], group)
        return rows

    return wire.Ranks(xp, _OPS, count, exchange, gather)
