"""The policy interpreter, on plain functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fpmix
from fpmix import Policy
from nestings import NESTINGS
from support import assert_close, assert_same_bits, normal, relative_error

W, X = jnp.asarray(normal(0, 8, 8)), jnp.asarray(normal(1, 4, 8))
PARAMS = {"w": W}


def dot_dtypes(function, *args):
    """The operand type of each product in a function, at any depth."""

    def walk(jaxpr):
        for eqn in getattr(jaxpr, "jaxpr", jaxpr).eqns:
            if eqn.primitive.name in ("dot_general", "conv_general_dilated"):
                yield from {v.aval.dtype.name for v in eqn.invars}
            for value in jax.tree.leaves(list(eqn.params.values())):
                if hasattr(getattr(value, "jaxpr", value), "eqns"):
                    yield from walk(value)

    return list(walk(jax.make_jaxpr(function)(*args)))


@pytest.mark.parametrize("jit", [jax.jit, lambda f: f])
@pytest.mark.parametrize(("policy", "dtype"), [("fp16", np.float16), ("bf16", jnp.bfloat16)])
def test_rounds_operands_and_result(policy, dtype, jit):
    def rounded(x):
        return np.asarray(x).astype(dtype).astype(np.float64)

    result = jit(fpmix.wrap(lambda p, x: x @ p["w"], policy))(PARAMS, X)
    assert_same_bits(result, rounded(rounded(X) @ rounded(W)).astype(np.float32))


@pytest.mark.parametrize("name", NESTINGS)
def test_products_are_narrowed_wherever_they_are(name):
    def loss(params, x):
        return jnp.sum(jnp.sin(NESTINGS[name](params["w"], x) / 4))

    wrapped = fpmix.wrap(loss, Policy("fp32", rules={"w": "fp16"}))
    grad = jax.grad(wrapped, (0, 1))
    assert set(dot_dtypes(wrapped, PARAMS, X)) == {"float16"}
    assert set(dot_dtypes(jax.grad(fpmix.wrap(loss, "fp16"), (0, 1)), PARAMS, X)) == {"float16"}
    # The custom rules triple the weight's gradient, so losing one would show.
    for function in (grad, jax.jit(grad)):
        assert 1e-5 < relative_error(function(PARAMS, X), jax.grad(loss, (0, 1))(PARAMS, X)) < 1e-2
    assert {row.path for row in fpmix.explain(loss, "fp16", PARAMS, X).rows} == {"w"}


def test_while_loop():
    def model(params, x):
        return jax.lax.while_loop(lambda h: jnp.abs(h @ params["w"]).max() < 1e3, lambda h: h @ params["w"], x)

    wrapped = fpmix.wrap(model, Policy("fp32", rules={"w": "fp16"}))
    assert dot_dtypes(wrapped, PARAMS, X) == ["float16"] * 2
    assert 0 < relative_error(wrapped(PARAMS, X), model(PARAMS, X)) < 1e-2


def test_vmap_and_second_derivatives_of_a_wrapped_function():
    def loss(params, x):
        return jnp.sum(jnp.tanh(x @ params["w"] / 4))

    for transform in (lambda f: jax.vmap(jax.grad(f), (None, 0)), jax.hessian):
        assert 0 < relative_error(transform(fpmix.wrap(loss, "fp16"))(PARAMS, X), transform(loss)(PARAMS, X)) < 1e-2


def rms_norm(h):
    h = 400 * h.astype(jnp.float32)
    return h * jax.lax.rsqrt(jnp.mean(h**2, -1, keepdims=True) + 1e-6)


@pytest.mark.parametrize(
    "after",
    [
        rms_norm,
        lambda h: jax.nn.softmax(jnp.where(jnp.zeros(h.shape, bool), h, jnp.finfo(jnp.float32).min)),
        lambda h: jax.nn.softmax(h * 0 + jnp.full(h.shape, -1e9, jnp.float32)),
        lambda h: jnp.log(h * 0 + 1e-8),
    ],
)
def test_everything_else_stays_float32(after):
    def model(params, x):
        return after(x @ params["w"])

    assert relative_error(fpmix.wrap(model, "fp16")(PARAMS, X), model(PARAMS, X)) < 1e-3


def test_an_unknown_primitive_runs_as_written_and_is_listed():
    def model(params, x):
        return jax.lax.custom_linear_solve(lambda v: params["w"] @ v, x[0], lambda matvec, b: matvec(b))

    wrapped = fpmix.wrap(model, "fp16")
    with pytest.warns(UserWarning, match="custom_linear_solve"):
        assert_same_bits(wrapped(PARAMS, X), model(PARAMS, X))
    wrapped(PARAMS, X)
    assert [row.operation for row in fpmix.explain(model, "fp16", PARAMS, X).untouched] == ["custom_linear_solve"]


def test_highest_precision_opts_out():
    def model(params, x):
        return jnp.dot(x, params["w"], precision="highest")

    assert_same_bits(fpmix.wrap(model, "fp16")(PARAMS, X), model(PARAMS, X))
    assert "highest" in str(fpmix.explain(model, "fp16", PARAMS, X))


def test_rules_activations_and_output():
    params = {"body": [W, W], "head": {"kernel": W}}

    def model(params, x, *, name):
        h = x @ params["body"][0] @ params["body"][1]
        return {name: (h @ h.T) @ (h @ params["head"]["kernel"]) / 1e4, "count": jnp.int32(1), "text": name}

    policy = Policy("fp16", activations="fp32", output="bf16", rules={"body.1": "bf16", "body/*": "fp32"})
    wrapped = fpmix.wrap(model, policy)
    assert dot_dtypes(lambda p: wrapped(p, X, name="y")["y"], params) == [
        *("float32", "bfloat16", "float32", "float16", "float32")
    ]
    output = wrapped(params, X, name="y")
    assert (output["y"].dtype, output["count"].dtype, output["text"]) == (jnp.bfloat16, jnp.int32, "y")
    rows = fpmix.explain(model, policy, params, X, name="y").rows
    assert [row[1:] for row in rows[:4]] == [
        ("body/0", (8, 8), "fp32", "body/*"),
        ("body/1", (8, 8), "bf16", "body.1"),
        (None, (8, 4), "fp32", None),
        ("head/kernel", (8, 8), "fp16", None),
    ]
    with pytest.raises(ValueError, match=r"'head/kernal' matches no parameter. Closest: 'head/kernel'"):
        fpmix.wrap(model, Policy("fp16", rules={"head/kernal": "fp32"}))(params, X, name="y")


def test_the_model_sees_float32_parameters():
    assert_close(fpmix.wrap(lambda w: w * w, "fp16")(jnp.float16(400)), 160_000)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_fp8_keeps_a_float32_result_that_is_asked_of_a_stored_half_weight(dtype):
    x, w = X.astype(dtype), W.astype(dtype)
    wrapped = fpmix.wrap(lambda w, x: jnp.dot(x, w, preferred_element_type=jnp.float32), "fp8")
    assert_same_bits(wrapped(w, x), fpmix.ops.dot(x.astype(jnp.float32), w, "fp8"))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_an_fp8_gradient_has_the_precision_that_its_weight_is_stored_in(dtype):
    def gradient(model, w):
        return jax.vjp(lambda w: model(w, X), w)[1](X)[0]

    w = W.astype(dtype)
    exact = gradient(lambda w, x: fpmix.ops.dot(x, w, "fp8"), w.astype(jnp.float32))
    assert_same_bits(gradient(fpmix.wrap(lambda w, x: x @ w, "fp8"), w), exact.astype(dtype))


def test_an_inner_wrap_wins():
    inner = fpmix.wrap(lambda w, x: x @ w, "fp32")
    outer = fpmix.wrap(lambda p, x: inner(p["w"], x) @ p["w"], "fp16")
    assert dot_dtypes(outer, PARAMS, X) == ["float32", "float16"]


def test_checkpointing_keeps_only_half_products():
    def loss(params, x):
        for _ in range(3):
            x = jax.nn.gelu(x @ params["w"])
        return x.sum()

    x = jnp.ones((100, 8))
    for policy in ("fp16", "bf16"):
        saving = jax.checkpoint(fpmix.wrap(loss, policy), policy=jax.checkpoint_policies.dots_saveable)
        kept = [r for r in jax.tree.leaves(jax.vjp(saving, PARAMS, x)[1]) if r.shape == x.shape and r is not x]
        assert [r.dtype.itemsize for r in kept] == [2, 2, 2]


def test_bad_models():
    with pytest.raises(TypeError, match="instance of"):
        fpmix.wrap(dict, "fp16")
    with pytest.raises(TypeError, match="first positional"):
        fpmix.wrap(lambda params: params, "fp16")(params=W)


@pytest.mark.parametrize("outer", [lambda a, b: jnp.einsum("i,j->ij", a, b), lambda a, b: a[:, None] @ b[None]])
def test_a_position_table_is_not_narrowed(outer):
    def table(gain):
        return gain * jnp.sin(outer(jnp.arange(4096.0), 1e4 ** -jnp.linspace(0, 1, 8)))

    assert_close(fpmix.wrap(table, "bf16")(X[0]), table(X[0]), atol=1e-6)
