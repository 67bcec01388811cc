"""`explain`: what a policy does to a model."""

from collections.abc import Callable
from typing import Any, cast

import jax

from fpmix import _trees
from fpmix._backends import choice
from fpmix._policy import kinds
from fpmix._policy.call import recording
from fpmix._policy.survey import Finding
from fpmix._policy.wrap import wrap
from fpmix_core.policy.explanation import Explanation
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.recipe import Recipe


def explain(model: object, policy: Policy | Recipe | str, /, *inputs: object, **kwargs: object) -> Explanation:
    """Lists every product with its weight's path, shape, precision and rule, and what is left alone.

    Nothing is computed and the model is not changed. The result prints as a table.

    Args:
        inputs, kwargs: What the model is called with. For a function they start with its parameters.
            For a linen module they are those of `apply`, and the variables may be left out.
    """
    policy = Policy.parse(policy)
    findings: list[Finding] = []

    def run() -> None:
        arguments, keywords = inputs, kwargs
        if kinds.is_nnx(model):
            from flax import nnx

            # Copies take the changes to state, and the cast to `policy.param`.
            copy, arguments, keywords = nnx.clone((model, inputs, kwargs), graph=True)
            function = cast(Callable[..., object], wrap(copy, policy))
        elif kinds.is_linen(model):
            function = cast(Callable[..., object], wrap(model, policy).apply)
            key = jax.random.key(0)
            keywords = {"rngs": {"params": key}, "mutable": True, **kwargs}
            if not _trees.starts_with_variables(inputs):
                for_init: dict[str, Any] = {name: x for name, x in kwargs.items() if name not in ("rngs", "mutable")}
                with recording(None):
                    arguments = (model.init(key, *inputs, **for_init), *inputs)
        else:
            function = cast(Callable[..., object], wrap(model, policy))
        function(*arguments, **keywords)

    with recording(findings):
        jax.eval_shape(run)
    return Explanation.of([finding.row for finding in findings], lambda work: choice.choose(None, work))
