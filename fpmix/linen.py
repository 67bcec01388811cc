"""fpmix for Flax linen."""

from fpmix._scaling.train_state import TrainState

__all__ = ["TrainState"]
