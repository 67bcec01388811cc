"""NNX's `Optimizer`, stepped by `apply_gradients`."""

from flax import nnx

from fpmix._scaling.apply import apply_gradients, steps_taken
from fpmix._trees import PyTree
from fpmix_kernels.pickling import pickled_as


@pickled_as("fpmix.nnx.Optimizer")
class Optimizer(nnx.Optimizer):
    """`nnx.Optimizer` with exact skips: on overflow, only the scaler's state changes."""

    def update(self, model: PyTree, grads: PyTree, /, **extra_args: object) -> None:
        """Steps `model` in place. No tree of updates is built, so none is returned."""
        params = nnx.as_pure(nnx.state(model, self.wrt, graph=self.graph))
        grads = nnx.as_pure(nnx.state(grads, self.wrt, graph=self.graph))
        params, opt_state = apply_gradients(
            self.tx, grads, nnx.as_pure(self.opt_state), params, **nnx.as_pure(extra_args)
        )
        nnx.update(model, params)
        nnx.update(self.opt_state, nnx.state(opt_state, graph=self.graph))
        self.step[...] += steps_taken(opt_state)
