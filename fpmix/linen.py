"""fpmix for Flax linen."""

from fpmix._layers.for_linen import Dense
from fpmix._scaling.train_state import TrainState

__all__ = ["Dense", "TrainState"]
