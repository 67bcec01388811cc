"""Describes one product of a jaxpr for `decide`, and runs it as decided."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike

from fpmix._ops import dot, fp8
from fpmix._policy.jaxprs import array_type
from fpmix._policy.shared_casts import SharedCasts
from fpmix_core.policy.decision import Description, Exemption, Form, Terms
from fpmix_core.policy.policy import Compute
from fpmix_core.policy.precision import DTYPE_NAMES
from fpmix_core.policy.recipe import Recipe
from fpmix_core.policy.weights import Origin, Origins

# The name scope around a product that a policy has already decided, so that an outer one leaves it.
_DECIDED = "fpmix_policy"


_FORMS = {"dot_general": Form.CONTRACTION, "conv_general_dilated": Form.CONVOLUTION}


def is_fp8(eqn: core.JaxprEqn) -> bool:
    """Whether the equation is part of one of fpmix's own FP8 products."""
    return fp8.SCOPE in str(eqn.source_info.name_stack)


def is_decided(eqn: core.JaxprEqn) -> bool:
    """Whether an inner wrap has set the equation's precision."""
    return _DECIDED in str(eqn.source_info.name_stack)


def describe(eqn: core.JaxprEqn, operands: Origins) -> Description:
    form = _FORMS.get(eqn.primitive.name, Form.UNSUPPORTED)
    if form is Form.UNSUPPORTED:
        return Description(form, operands[:2], exemption=_exemption(eqn))
    dtypes = tuple(array_type(atom).dtype.name for atom in (*eqn.invars, *eqn.outvars))
    terms = _terms(eqn) if form is Form.CONTRACTION else Terms.MANY
    return Description(form, operands[:2], terms, dtypes, _exemption(eqn))


def _terms(eqn: core.JaxprEqn) -> Terms:
    (summed, _), _ = eqn.params["dimension_numbers"]
    if not summed:
        return Terms.NO_SUM
    shape = array_type(eqn.invars[0]).shape
    return Terms.ONE if all(shape[axis] == 1 for axis in summed) else Terms.MANY


def _exemption(eqn: core.JaxprEqn) -> Exemption | None:
    if is_fp8(eqn):
        return Exemption.OWN_RECIPE
    if is_decided(eqn):
        return Exemption.INNER_WRAP
    precision = eqn.params.get("precision")
    if isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset):
        return Exemption.OWN_ALGORITHM
    if isinstance(precision, tuple) and jax.lax.Precision.HIGHEST in precision:
        return Exemption.HIGHEST_PRECISION
    return None


def run(
    eqn: core.JaxprEqn, compute: Compute, weight: int, origin: Origin | None, casts: SharedCasts, *arrays: ArrayLike
) -> jax.Array:
    """The product in `compute`, with the type that it had. Operand number `weight` is the weight, and has `origin`."""
    result_type = array_type(eqn.outvars[0])
    written, operands = result_type.dtype, [jnp.asarray(x) for x in arrays]
    if isinstance(compute, Recipe):
        other, stored_in = 1 - weight, None if origin is None else origin.stored_in
        dtypes = _written_in_fp8(operands[other].dtype, operands[weight].dtype, written, stored_in)
        with jax.named_scope(_DECIDED):
            if casts.holds_bf16(eqn, other):
                operands[other] = operands[other].astype(jnp.bfloat16)
            lhs, rhs = operands
            return dot.contract(
                lhs,
                rhs,
                eqn.params["dimension_numbers"],
                weight,
                compute,
                written,
                sharding=result_type.sharding,
                written=dtypes,
                casts=casts.of(eqn, other),
            )
    dtype = jnp.dtype(DTYPE_NAMES[compute])
    if (dtype, written) == (jnp.bfloat16, jnp.float32):
        casts.note_bf16_result(eqn)
    with jax.named_scope(_DECIDED):
        narrow = [_rounded(x, dtype).astype(dtype) for x in operands]
        result = eqn.primitive.bind(*narrow, **{**eqn.params, "preferred_element_type": dtype})
        return _rounded(result.astype(written), dtype)


def _written_in_fp8(x: np.dtype, w: np.dtype, y: np.dtype, stored_in: str | None) -> dot.Dtypes:
    """bfloat16 in place of float32: it is half the traffic, and far finer than the operands.

    A weight's gradient is not narrowed unless the weight is stored in bfloat16. Nor is a float32 result that the model
    asks of two half operands, where a weight counts as it was before `call` widened it.
    """

    def narrowed(dtype: np.dtype) -> np.dtype:
        return jnp.dtype(jnp.bfloat16) if dtype == jnp.float32 else dtype

    weight_size = 2 if stored_in in ("bfloat16", "float16") else w.itemsize
    asks_for_more = max(x.itemsize, weight_size) < y.itemsize
    return dot.Dtypes(y if asks_for_more else narrowed(y), narrowed(x), narrowed(w) if stored_in == "bfloat16" else w)


def _rounded(x: jax.Array, dtype: np.dtype) -> jax.Array:
    """Under jit, XLA drops the rounding of a bfloat16 product that is widened again. This it keeps."""
    if dtype == jnp.bfloat16 and x.dtype == jnp.float32:
        return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
    return x
