"""One call of a model under a policy: the part that functions, linen and NNX share."""

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from fpmix._policy.interpreter import Traced
from fpmix._policy.survey import Finding, survey
from fpmix_core.policy.casting import cast_arrays
from fpmix_core.policy.explanation import Untouched
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.rules import check_rules
from fpmix_core.policy.weights import Origin, is_thin
from fpmix_kernels.backends.portable.scaling import widened

Output = TypeVar("Output")
State = TypeVar("State")

_findings: contextvars.ContextVar[list[Finding] | None] = contextvars.ContextVar("findings", default=None)


@contextlib.contextmanager
def recording(findings: list[Finding] | None) -> Iterator[None]:
    """Collects in `findings` what the outermost wrapped calls do."""
    token = _findings.set(findings)
    try:
        yield
    finally:
        _findings.reset(token)


def call(
    policy: Policy,
    function: Callable[..., tuple[Output, State]],
    weights: Sequence[jax.Array],
    names: Sequence[Sequence[str]],
    warned: set[Untouched],
) -> tuple[Output, State]:
    """Runs `function(*weights)`, which returns the model's output and its new state.

    Args:
        names: Each weight's paths.
        warned: What this model has warned of already; it is added to.
    """
    check_rules(policy.rules, [name for aliases in names for name in aliases])
    inputs = tuple(
        Origin(tuple(paths), w.size, pure=True, stored_in=w.dtype.name, is_thin=is_thin(w.shape))
        for paths, w in zip(names, weights, strict=True)
    )
    with recording(None):
        traced = Traced(lambda *stored: function(*(widened(jnp, w) for w in stored)), weights)

    findings = list(survey(policy, traced.jaxpr, inputs))
    if (record := _findings.get()) is not None:
        record += findings
    else:
        for row, deserves_warning in findings:
            if deserves_warning and isinstance(row, Untouched) and row not in warned:
                warned.add(row)
                warnings.warn(row.warning(), stacklevel=3)
    output, state = traced.run(policy, inputs, weights)
    return cast_arrays(output, policy.output), state


def path_name(keys: Sequence[object]) -> str:
    """A pytree path as rules see it: without linen's leading `params`, or the box around an array."""
    if keys and keys[-1] == jax.tree_util.GetAttrKey("value"):
        keys = keys[:-1]
    return jax.tree_util.keystr(tuple(keys), simple=True, separator="/").removeprefix("params/")
