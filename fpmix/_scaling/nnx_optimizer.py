"""NNX's `Optimizer`, stepped by `apply_gradients`."""

from typing import Any

from flax import nnx

from fpmix._scaling.apply import apply_gradients, steps_taken
from fpmix_kernels.pickling import pickled_as


@pickled_as("fpmix.nnx.Optimizer")
class Optimizer(nnx.Optimizer):
    """`nnx.Optimizer` with exact skips: on overflow, only the scaler's state changes."""

    def update(self, model: Any, grads: Any, /, **extra_args: Any) -> None:
        """Steps `model` in place. No tree of updates is built, so none is returned."""
        params, grads = (nnx.as_pure(nnx.state(x, self.wrt, graph=self.graph)) for x in (model, grads))
        params, opt_state = apply_gradients(
            self.tx, grads, nnx.as_pure(self.opt_state), params, **nnx.as_pure(extra_args)
        )
        nnx.update(model, params)
        nnx.update(self.opt_state, nnx.state(opt_state, graph=self.graph))
        self.step[...] += steps_taken(opt_state)
