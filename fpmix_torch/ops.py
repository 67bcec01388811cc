"""The kernels as torch functions. They work under `torch.compile(fullgraph=True)`."""

from fpmix_torch._ops.scaling import unscale, unscale_, update_scale

__all__ = ["unscale", "unscale_", "update_scale"]
