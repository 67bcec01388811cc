"""The kernels as torch functions. They work under `torch.compile(fullgraph=True)`."""

from fpmix_kernels import pickling
from fpmix_kernels.formats import QTensor
from fpmix_torch._ops.dot import dot
from fpmix_torch._ops.fp8 import dequantize, matmul_nt, quantize
from fpmix_torch._ops.scaling import unscale, unscale_, update_scale

__all__ = ["QTensor", "dequantize", "dot", "matmul_nt", "quantize", "unscale", "unscale_", "update_scale"]

pickling.name_functions_after(__name__)
