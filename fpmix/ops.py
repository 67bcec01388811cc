"""The kernels as JAX functions. They work under `jit`, `vmap` and `shard_map`."""

from fpmix._ops.dot import dot
from fpmix._ops.fp8 import dequantize, matmul_nt, quantize
from fpmix._ops.scaling import unscale, update_scale
from fpmix_kernels import pickling
from fpmix_kernels.formats import QTensor

__all__ = ["QTensor", "dequantize", "dot", "matmul_nt", "quantize", "unscale", "update_scale"]

pickling.name_functions_after(__name__)
