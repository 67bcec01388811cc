"""The kernels as JAX functions. They work under `jit`, `vmap` and `shard_map`."""

from fpmix._ops.scaling import unscale, update_scale

__all__ = ["unscale", "update_scale"]
