"""`initialize`: a model, its parameters and its optimizer, set up for one level."""

from typing import Any

import jax
import optax

from fpmix import _trees
from fpmix._optim.adam import adamw
from fpmix._optim.fused import ScalarOrSchedule
from fpmix._policy.wrap import is_module, wrap
from fpmix._trees import TreeT
from fpmix_core.optim import levels
from fpmix_core.policy.casting import cast_arrays
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.recipe import Recipe


def initialize(
    model: object,
    params: TreeT,
    opt_level: str = "O1",
    *,
    policy: Policy | Recipe | str = "fp8",
    master_weights: bool = False,
    learning_rate: ScalarOrSchedule = 1e-3,
    **adamw_arguments: Any,
) -> tuple[Any, TreeT, optax.GradientTransformationExtraArgs]:
    """Returns the wrapped model, the parameters in the level's types, and `fpmix.adamw` at that level.

    Args:
        params: For an NNX module, `nnx.state(model, nnx.Param)`; the module's variables are cast too.
        master_weights: Keeps the weights in float32.
    """
    level, policy = levels.as_level(opt_level), levels.as_policy(policy)
    tx = adamw(learning_rate, opt_level=opt_level, **adamw_arguments)
    if not any(map(_trees.is_float, jax.tree.leaves(params))):
        raise TypeError(
            f"params must be the model's parameters, not {params!r}. For NNX, pass nnx.state(model, nnx.Param)."
        )
    model = wrap(model, policy)

    def cast(x: object) -> object:
        if not _trees.is_float(x):
            return x
        return cast_arrays(x, levels.weight_precision(level, x.shape, master_weights))

    params = jax.tree.map(cast, params)
    if is_module(model, "flax.nnx"):
        from flax import nnx

        nnx.update(model, params)
    return model, params, tx
