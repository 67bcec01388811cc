"""`Recipe`: how a product is computed in FP8."""

import dataclasses
from collections.abc import Callable
from typing import Any

from fpmix_kernels.backends.selection import Choice, Work
from fpmix_kernels.formats import Block, as_format, has_scales_along_rows
from fpmix_kernels.linear import Spec, products
from fpmix_kernels.pickling import pickled_as

# The tiles of activations and gradients, the tiles of weights, and the gradients' format.
RECIPES: dict[str, tuple[Block, Block, str]] = {
    "tensorwise": (None, None, "e5m2"),
    "rowwise": ((1, -1), (1, -1), "e4m3"),
    "blockwise": ((1, 128), (128, 128), "e4m3"),
    "mxfp8": ((1, 32), (1, 32), "e4m3"),
}


@pickled_as("fpmix.config.Recipe")
@dataclasses.dataclass(frozen=True, init=False)
class Recipe:
    """The formats and scales of an FP8 product and its two gradients. It holds no state.

    Args:
        name: "tensorwise", "rowwise", "blockwise" or "mxfp8".
        grad_format: The output gradient's format. The default is "e5m2" for tensorwise, else "e4m3".
        fp8_weight_grad: If false, the weight's gradient is a bfloat16 product.
        fast_accumulation: Lets a GPU's tensor cores keep the forward product's running sums in fewer bits than
            float32, which is faster. The default is true for tensorwise and rowwise; the others cannot.
    """

    name: str
    grad_format: str
    fp8_weight_grad: bool
    fast_accumulation: bool

    def __init__(
        self,
        name: str,
        *,
        grad_format: str | None = None,
        fp8_weight_grad: bool = True,
        fast_accumulation: bool | None = None,
    ) -> None:
        if not isinstance(name, str) or name not in RECIPES:
            raise ValueError(f"{name!r} is not a recipe. Choose from: {', '.join(map(repr, RECIPES))}.")
        if fast_accumulation is None:
            fast_accumulation = _can_accumulate_fast(name)
        for argument, value in (("fp8_weight_grad", fp8_weight_grad), ("fast_accumulation", fast_accumulation)):
            if not isinstance(value, bool):
                raise TypeError(f"{argument} must be True or False, not {value!r}.")
        if fast_accumulation and not _can_accumulate_fast(name):
            raise ValueError(
                f"{name} scales its sums as it goes, so it has no fast accumulation. "
                "Leave out fast_accumulation=True, or use 'tensorwise' or 'rowwise'."
            )
        fields = {
            "name": name,
            "grad_format": RECIPES[name][2] if grad_format is None else as_format("grad_format", grad_format),
            "fp8_weight_grad": fp8_weight_grad,
            "fast_accumulation": fast_accumulation,
        }
        for field, setting in fields.items():
            object.__setattr__(self, field, setting)

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """A pickle that lacks a field gets its default."""
        Recipe.__init__(self, **fields)

    def __str__(self) -> str:
        words = [f"fp8:{self.name}"]
        if self.grad_format != RECIPES[self.name][2]:
            words.append(f"{self.grad_format} dy")
        if not self.fp8_weight_grad:
            words.append("bf16 dw")
        if self.fast_accumulation != _can_accumulate_fast(self.name):
            words.append("no fast accumulation")
        return ", ".join(words)


def _can_accumulate_fast(name: str) -> bool:
    return not has_scales_along_rows(RECIPES[name][0])


def names_a_recipe(value: Any) -> bool:
    return isinstance(value, Recipe) or (isinstance(value, str) and value.strip().partition(":")[0] == "fp8")


def as_recipe(value: Any) -> Recipe:
    """From a `Recipe`, its name, "fp8" or "fp8:<name>"."""
    if isinstance(value, Recipe):
        return value
    if isinstance(value, str):
        value = "tensorwise" if value.strip() == "fp8" else value.strip().removeprefix("fp8:")
    return Recipe(value)


def spec_of(recipe: Recipe) -> Spec:
    block, weight_block, _ = RECIPES[recipe.name]
    return Spec(block, weight_block, recipe.grad_format, recipe.fp8_weight_grad, recipe.fast_accumulation)


def choice_for(recipe: Recipe, choose: Callable[[Work], Choice]) -> Choice:
    """The back end of the recipe's products: the portable one if any of them runs there."""
    choices = [choose(work) for work in products(spec_of(recipe), "bfloat16")]
    return next((choice for choice in choices if choice.name == "portable"), choices[0])
