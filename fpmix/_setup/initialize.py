"""`initialize`: a model, its parameters and its optimizer, set up for one level."""

from typing import Any

import jax
import optax

from fpmix import _trees
from fpmix._optim.adam import adamw
from fpmix._optim.fused import ScalarOrSchedule
from fpmix._policy import kinds
from fpmix._policy.wrap import wrap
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
    """Sets up low-bit training: wraps the model, casts its weights, and makes the fused optimizer.

    Args:
        model: objectthing that `wrap` takes.
        params: Its parameters. For an NNX module, `nnx.state(model, nnx.Param)`; the module's variables are cast too.
        opt_level: "O0" stores everything in float32. "O1" stores large weights in bfloat16. "O2" also stores their
            moments in 8 and 16 bits, and "O3" in 8 and 8.
        policy: The precision of the products, as for `wrap`. It cannot set `param`.
        master_weights: Keeps the weights in float32.
        learning_rate: A number or an optax schedule.
        **adamw_arguments: These go to `fpmix.adamw`.

    Returns:
        `(model, params, tx)`: the wrapped model, the parameters in the level's types, and `fpmix.adamw` at that level.

    Example:
        >>> import fpmix, jax.numpy as jnp
        >>> def model(params, x):
        ...     return x @ params["w"] + params["b"]
        >>> params = {"w": jnp.ones((128, 128)), "b": jnp.zeros(128)}
        >>> model, params, tx = fpmix.initialize(model, params, "O2", learning_rate=3e-4)
        >>> opt_state = tx.init(params)
        >>> print(params["w"].dtype, params["b"].dtype)
        bfloat16 float32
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
    if kinds.is_nnx(model):
        from flax import nnx

        nnx.update(model, params)
    return model, params, tx
