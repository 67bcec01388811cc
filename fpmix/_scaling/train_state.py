"""linen's `TrainState`, stepped by `apply_gradients`."""

from collections.abc import Mapping
from typing import Self

from flax.training import train_state

from fpmix._compat.linen import FP8_STATE_COLLECTION
from fpmix._scaling.apply import apply_gradients, steps_taken
from fpmix._trees import PyTree
from fpmix_kernels.pickling import pickled_as


@pickled_as("fpmix.linen.TrainState")
class TrainState(train_state.TrainState):
    """Flax's `TrainState` with exact skips: on overflow, only the scaler's state changes."""

    def apply_gradients(self, *, grads: PyTree, **kwargs: object) -> Self:
        """The state after one step. `kwargs` replace other fields, whether or not it is skipped."""
        if isinstance(grads, Mapping) and FP8_STATE_COLLECTION in grads:
            raise ValueError(
                "Flax's FP8 layers keep their state in the gradients, where loss scaling corrupts it. "
                "Use plain layers under fpmix.wrap instead."
            )
        params, opt_state = apply_gradients(self.tx, grads, self.opt_state, self.params)
        return self.replace(step=self.step + steps_taken(opt_state), params=params, opt_state=opt_state, **kwargs)
