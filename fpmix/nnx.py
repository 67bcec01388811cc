"""fpmix for Flax NNX."""

from fpmix._layers.for_nnx import Linear
from fpmix._scaling.nnx_optimizer import Optimizer

__all__ = ["Linear", "Optimizer"]
