"""Decides one product's precision, and runs it in that precision."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from fpmix.config import Policy
from fpmix.config.policy import Decision, decide
from fpmix.config.precision import DTYPE_NAMES
from fpmix.config.weights import Origins, weight_of

# The name scope around a product that a policy has already decided, so that an outer one leaves it.
_DECIDED = "fpmix_policy"


class Verdict(NamedTuple):
    weight: int | None
    """Which operand is the weight."""
    path: str | None
    decision: Decision
    left_because: str | None = None
    """Why the product runs as written, if it does."""
    by_request: bool = True


def judge(policy: Policy, eqn: core.JaxprEqn, operands: Origins) -> Verdict:
    weight, names = weight_of(operands[:2])
    verdict = Verdict(weight, names[0] if names else None, decide(policy, names))
    if eqn.primitive.name not in ("dot_general", "conv_general_dilated"):
        return verdict._replace(left_because="fpmix cannot narrow this operation", by_request=False)
    if _DECIDED in str(eqn.source_info.name_stack):
        return verdict._replace(left_because="an inner wrap sets its precision")
    precision = eqn.params["precision"]
    if isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        return verdict._replace(left_because="it names its own algorithm")
    if precision is not None and jax.lax.Precision.HIGHEST in precision:
        return verdict._replace(left_because='it asks for precision="highest"')
    for atom in (*eqn.invars, *eqn.outvars):
        dtype = atom.aval.dtype  # type: ignore[attr-defined]
        if dtype.name not in DTYPE_NAMES.values():
            return verdict._replace(left_because=f"it computes in {dtype}", by_request=False)
    return verdict


def run(eqn: core.JaxprEqn, verdict: Verdict, lhs: Any, rhs: Any) -> jax.Array:
    """The product in its decided precision, with the type that it had."""
    dtype = jnp.dtype(DTYPE_NAMES[verdict.decision.compute])
    written = eqn.outvars[0].aval.dtype  # type: ignore[attr-defined]
    with jax.named_scope(_DECIDED):
        operands = (_rounded(jnp.asarray(x), dtype).astype(dtype) for x in (lhs, rhs))
        result = eqn.primitive.bind(*operands, **{**eqn.params, "preferred_element_type": dtype})
        return _rounded(result.astype(written), dtype)


def _rounded(x: jax.Array, dtype: Any) -> jax.Array:
    """Under jit, XLA drops the rounding of a bfloat16 product that is widened again. This it keeps."""
    if dtype == jnp.bfloat16 and x.dtype == jnp.float32:
        return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return x
