"""Collectives that send FP8 and sum in float32, for use inside `jax.shard_map`."""

from fpmix._distributed.collectives import all_gather, all_reduce, reduce_gradients, reduce_scatter
from fpmix_kernels import pickling

__all__ = ["all_gather", "all_reduce", "reduce_gradients", "reduce_scatter"]

pickling.name_functions_after(__name__)
