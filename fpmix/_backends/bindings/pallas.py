"""The Pallas kernels. They are loaded at their first use, since Pallas is slow to import."""

import jax

from fpmix._backends.bindings.base import Binding, Unscaled
from fpmix_kernels.backends.entry import Work
from fpmix_kernels.backends.table import PALLAS
from fpmix_kernels.formats import QTensor


class Pallas(Binding):
    backend = PALLAS

    def matmul_nt(self, work: Work, a: QTensor[jax.Array], b: QTensor[jax.Array]) -> jax.Array:
        from fpmix_kernels.backends.pallas.matmul import matmul_nt

        arrays, blocks = (a.data, a.scale, b.data, b.scale), (a.block, b.block)
        hopper, interpret = self.platform == "cuda", self.platform == "cpu"
        return matmul_nt(*arrays, blocks=blocks, dtype=work.dtype, hopper=hopper, interpret=interpret)

    def unscale(
        self, grads: list[jax.Array], add_to: list[jax.Array] | None, scale: jax.Array, add_scale: jax.Array
    ) -> Unscaled:
        from fpmix_kernels.backends.pallas.unscale import unscale

        return unscale(grads, add_to, scale, add_scale, interpret=self.platform == "cpu")


BINDING = Pallas
