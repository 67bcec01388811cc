"""JAX on one device, as the self-test drives it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fpmix import ops
from fpmix._ops import adam
from fpmix_kernels.selftest import Probe


def probe(device: Any) -> Probe:
    return Probe(
        ops,
        array=lambda x: jax.device_put(x, device),
        values=lambda x: np.asarray(x).astype(np.float32),
        dtype=jnp.dtype,
        adam=lambda item, verdict, backend: adam.step([item], verdict, jnp.int32(0), backend)[0][0],
    )
