"""What shared code may call of a front end's `ops`, each of which chooses its own back end."""

from collections.abc import Callable
from typing import Protocol

from fpmix_kernels.arrays import A
from fpmix_kernels.formats import QTensor


class CastOps(Protocol[A]):
    """The casts alone."""

    @property
    def quantize(self) -> Callable[..., QTensor[A]]: ...
    @property
    def dequantize(self) -> Callable[..., A]: ...


class PublicOps(CastOps[A], Protocol[A]):
    """`fpmix.ops` or `fpmix_torch.ops`."""

    @property
    def unscale(self) -> Callable[..., tuple[list[A], A, A]]: ...
