"""fpmix for Flax NNX."""

from fpmix._scaling.nnx_optimizer import Optimizer

__all__ = ["Optimizer"]
