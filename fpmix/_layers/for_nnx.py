"""NNX's `Linear`, in FP8."""

from typing import Any

from flax import nnx

from fpmix._ops.dot import dot_general
from fpmix_core.policy.recipe import Recipe
from fpmix_kernels.pickling import pickled_as


@pickled_as("fpmix.nnx.Linear")
class Linear(nnx.Linear):
    """`nnx.Linear`, with the same parameters, whose three products follow an FP8 `recipe`."""

    def __init__(
        self, in_features: int, out_features: int, *, recipe: Recipe | str = "tensorwise", **options: Any
    ) -> None:
        if "dot_general" in options:
            raise ValueError("this layer's recipe sets its dot_general. To use your own, take nnx.Linear.")
        super().__init__(in_features, out_features, dot_general=dot_general(recipe), **options)
