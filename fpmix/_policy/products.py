"""Decides one product's precision, and runs it in that precision."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from fpmix._ops import dot, fp8
from fpmix._policy.shared_casts import SharedCasts
from fpmix_core.policy.policy import Decision, Policy, decide
from fpmix_core.policy.precision import DTYPE_NAMES
from fpmix_core.policy.recipe import Recipe
from fpmix_core.policy.weights import SUMS_NOTHING, Origins, builds_a_weight, sums_nothing, weight_of

# The name scope around a product that a policy has already decided, so that an outer one leaves it.
_DECIDED = "fpmix_policy"


class Verdict(NamedTuple):
    weight: int | None
    """Which operand is the weight."""
    path: str | None
    decision: Decision
    is_stored_in_half: bool
    """Whether the weight's gradient will end up in 16 bits."""
    left_because: str | None = None
    """Why the product runs as written, if it does."""
    by_request: bool = True


def is_fp8(eqn: core.JaxprEqn) -> bool:
    """Whether the equation is part of one of fpmix's own FP8 products."""
    return fp8.SCOPE in str(eqn.source_info.name_stack)


def is_decided(eqn: core.JaxprEqn) -> bool:
    """Whether an inner wrap has set the equation's precision."""
    return _DECIDED in str(eqn.source_info.name_stack)


def judge(policy: Policy, eqn: core.JaxprEqn, operands: Origins) -> Verdict:
    weight, names = weight_of(operands[:2])
    suits_fp8 = eqn.primitive.name == "dot_general" and not builds_a_weight(operands[:2])
    origin = None if weight is None else operands[weight]
    decision = decide(policy, names, suits_fp8)
    verdict = Verdict(weight, names[0] if names else None, decision, origin is not None and origin.is_half)
    if is_fp8(eqn):
        return verdict._replace(left_because="it has an FP8 recipe of its own")
    if eqn.primitive.name not in ("dot_general", "conv_general_dilated"):
        return verdict._replace(left_because="fpmix cannot narrow this operation", by_request=False)
    if is_decided(eqn):
        return verdict._replace(left_because="an inner wrap sets its precision")
    if eqn.primitive.name == "dot_general":
        shape = eqn.invars[0].aval.shape  # type: ignore[attr-defined]
        if sums_nothing([shape[axis] for axis in eqn.params["dimension_numbers"][0][0]], bool(names)):
            return verdict._replace(left_because=SUMS_NOTHING)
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


def run(eqn: core.JaxprEqn, verdict: Verdict, casts: SharedCasts, lhs: Any, rhs: Any) -> jax.Array:
    """The product in its decided precision, with the type that it had."""
    aval: Any = eqn.outvars[0].aval
    compute, written = verdict.decision.compute, aval.dtype
    if isinstance(compute, Recipe):
        operands, weight = [jnp.asarray(lhs), jnp.asarray(rhs)], int(verdict.weight != 0)
        options: dict[str, Any] = {
            "sharding": aval.sharding,
            "written": _written_in_fp8(operands[1 - weight].dtype, operands[weight].dtype, written, verdict),
            "casts": casts.of(eqn, 1 - weight),
        }
        with jax.named_scope(_DECIDED):
            if casts.holds_bf16(eqn, 1 - weight):
                operands[1 - weight] = operands[1 - weight].astype(jnp.bfloat16)
            lhs, rhs = operands
            return dot.contract(lhs, rhs, eqn.params["dimension_numbers"], weight, compute, written, **options)
    dtype = jnp.dtype(DTYPE_NAMES[compute])
    if (dtype, written) == (jnp.bfloat16, jnp.float32):
        casts.note_bf16_result(eqn)
    with jax.named_scope(_DECIDED):
        narrow = (_rounded(jnp.asarray(x), dtype).astype(dtype) for x in (lhs, rhs))
        result = eqn.primitive.bind(*narrow, **{**eqn.params, "preferred_element_type": dtype})
        return _rounded(result.astype(written), dtype)


def _written_in_fp8(x: Any, w: Any, y: Any, verdict: Verdict) -> dot.Dtypes:
    """bfloat16 in place of float32: it is half the traffic, and far finer than the operands.

    A float32 weight's gradient stays so, as does a float32 result that the model asks of two half operands.
    """

    def narrowed(dtype: Any) -> Any:
        return jnp.dtype(jnp.bfloat16) if dtype == jnp.float32 else dtype

    asks_for_more = max(x.itemsize, w.itemsize) < y.itemsize
    return dot.Dtypes(y if asks_for_more else narrowed(y), narrowed(x), narrowed(w) if verdict.is_stored_in_half else w)


def _rounded(x: jax.Array, dtype: Any) -> jax.Array:
    """Under jit, XLA drops the rounding of a bfloat16 product that is widened again. This it keeps."""
    if dtype == jnp.bfloat16 and x.dtype == jnp.float32:
        return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return x
