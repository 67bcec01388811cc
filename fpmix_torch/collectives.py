"""Collectives that send FP8 and sum in float32."""

from fpmix_kernels import pickling
from fpmix_torch._distributed.collectives import all_gather, all_reduce, ddp_hook, reduce_scatter

__all__ = ["all_gather", "all_reduce", "ddp_hook", "reduce_scatter"]

pickling.name_functions_after(__name__)
