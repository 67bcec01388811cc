"""`wrap`: a model that runs under a policy."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import jax

from fpmix import _trees
from fpmix._policy import kinds
from fpmix._policy.call import call, path_name
from fpmix_core.policy.explanation import Untouched
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.recipe import Recipe

Model = TypeVar("Model")


def wrap(model: Model, policy: Policy | Recipe | str) -> Model:
    """Runs a model's matrix products and convolutions in the policy's precisions.

    Everything else runs as written, on float32 parameters. `explain` lists what happens to each
    product. Wrapping a wrapped module replaces its policy.

    Args:
        model: A linen module, an NNX module, or a function whose first argument is its parameters.
            The result is of the same kind, with the same parameters. A wrapped NNX module shares
            its variables with the original, and `policy.param` casts them in place.
        policy: A `Policy`, a `Recipe`, or a string such as "fp16".

    Returns:
        The wrapped model. The original still runs as written.

    Example:
        >>> import fpmix, jax.numpy as jnp
        >>> def model(params, x):
        ...     return x @ params["w"]
        >>> y = fpmix.wrap(model, "bf16")({"w": jnp.eye(2)}, jnp.array([1.0, 257.0]))
        >>> print(y.tolist(), y.dtype)  # bfloat16 cannot hold 257
        [1.0, 256.0] float32
    """
    policy = Policy.parse(policy)
    if kinds.is_linen(model):
        from fpmix._policy import for_linen  # Flax is slow to import, and a plain function needs none of it.

        return cast(Model, for_linen.wrap(model, policy))
    if kinds.is_nnx(model):
        from fpmix._policy import for_nnx

        return cast(Model, for_nnx.wrap(model, policy))
    if kinds.is_torch(model):
        raise TypeError("fpmix.wrap is for JAX. For a torch module, use fpmix_torch.wrap.")
    if isinstance(model, type) or not callable(model):
        raise TypeError(
            f"model must be an instance of a linen or NNX module, or a function of (params, ...), not {model!r}."
        )
    return cast(Model, _wrap_function(model, policy))


def policy_of(model: object) -> Policy | None:
    return getattr(model, "_fpmix_policy", None)


def _wrap_function(function: Callable[..., object], policy: Policy) -> Callable[..., object]:
    warned: set[Untouched] = set()

    @functools.wraps(function, updated=())
    def wrapped(*args: object, **kwargs: object) -> object:
        if not args:
            raise TypeError("a wrapped function takes its parameters as the first positional argument.")
        if _trees.has_nnx_nodes(args[0]):
            from fpmix._policy import for_nnx

            return for_nnx.call_with_state(policy, function, args, kwargs, warned)

        keyed, structure = jax.tree.flatten_with_path(args[0])
        weights = {keys: leaf for keys, leaf in keyed if _trees.is_float(leaf)}

        def pure(*values: jax.Array) -> tuple[object, None]:
            remaining = iter(values)
            params = jax.tree.unflatten(
                structure, [next(remaining) if keys in weights else leaf for keys, leaf in keyed]
            )
            return function(params, *args[1:], **kwargs), None

        names = [(path_name(keys) or "params",) for keys in weights]
        return call(policy, pure, list(weights.values()), names, warned)[0]

    vars(wrapped)["_fpmix_policy"] = policy
    return wrapped
