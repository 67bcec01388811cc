"""linen's `Dense`, in FP8."""

from flax import linen as nn

from fpmix._ops.dot import DotGeneral, dot_general
from fpmix_core.policy.recipe import Recipe
from fpmix_kernels.pickling import pickled_as


@pickled_as("fpmix.linen.Dense")
class Dense(nn.Dense):
    """`flax.linen.Dense`, with the same parameters, whose three products follow an FP8 `recipe`."""

    recipe: Recipe | str = "tensorwise"

    def __post_init__(self) -> None:
        # A clone is given the hook that its original made.
        if self.dot_general_cls is not None or not isinstance(self.dot_general, DotGeneral | None):
            raise ValueError("this layer's recipe sets its dot_general. To use your own, take flax.linen.Dense.")
        self.dot_general = dot_general(self.recipe)
        super().__post_init__()
