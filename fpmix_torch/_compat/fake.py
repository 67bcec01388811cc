"""Tensors that have a shape and a device, but no values.

Meta tensors are public, but have no device of their own, so autocast and the choice of kernels would pass them by.
"""

from torch._subclasses.fake_tensor import FakeTensorMode

__all__ = ["FakeTensorMode"]
