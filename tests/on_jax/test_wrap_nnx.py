import copy

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import fpmix
from fpmix import Policy
from support import assert_close, assert_same_bits, normal, relative_error

X = jnp.asarray(normal(0, 6, 8))


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.head = nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.head.kernel = self.first.kernel

    def encode(self, x):
        return self.first(x)

    def __call__(self, x, *, negate=False):
        x = self.head(self.drop(self.norm(self.encode(x))))
        return -x if negate else x


def assert_half_close(actual, expected):
    assert 1e-5 < relative_error(actual, expected) < 3e-3


@pytest.mark.parametrize("jit", [nnx.jit, lambda f: f])
def test_state_advances_as_without_the_wrap(jit):
    plain, wrapped = Net(), fpmix.wrap(Net(), "fp16")
    assert isinstance(wrapped, Net) and wrapped.head.kernel is wrapped.first.kernel
    call = jit(lambda model: model(X, negate=True))
    for _ in range(3):
        assert_half_close(call(wrapped), call(plain))
    assert jax.tree.structure(nnx.state(wrapped)) == jax.tree.structure(nnx.state(plain))
    assert_close(nnx.state(wrapped), nnx.state(plain), atol=1e-3)
    plain.eval(), wrapped.eval()
    assert_half_close(call(wrapped), call(plain))
    assert_half_close(jax.jit(lambda x: wrapped(x))(X), plain(X))


def test_survives_split_clone_and_deepcopy():
    wrapped = fpmix.wrap(Net(), "fp16")
    assert_half_close(wrapped.encode(X), Net().encode(X))
    for twin in (nnx.merge(*nnx.split(wrapped)), nnx.clone(wrapped), copy.deepcopy(wrapped)):
        assert_same_bits(twin.encode(X), wrapped.encode(X))


def test_gradients_as_a_submodule():
    plain, wrapped = nnx.Sequential(Net()), nnx.Sequential(fpmix.wrap(Net(), "fp16"))
    assert_half_close(*(nnx.grad(lambda m: jnp.sin(m(X)).sum())(m) for m in (wrapped, plain)))


@pytest.mark.parametrize("name", ["first/kernel", "head.kernel"])
def test_a_tied_weight_answers_to_each_name(name):
    policy = Policy("fp16", rules={name: "fp32"})
    model = Net()
    assert [row.precision for row in fpmix.explain(model, policy, X).rows] == ["fp32", "fp32"]
    assert_same_bits(nnx.state(model), nnx.state(Net()))
    assert_close(fpmix.wrap(model, policy)(X), Net()(X), atol=1e-5)


def test_scanned_layers():
    class Stack(nnx.Module):
        def __init__(self):
            self.layers = nnx.vmap(lambda key: nnx.Linear(8, 8, rngs=nnx.Rngs(key)))(
                jax.random.split(jax.random.key(0))
            )

        def __call__(self, x):
            return nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)

    assert_half_close(fpmix.wrap(Stack(), Policy("fp32", rules={"layers/kernel": "fp16"}))(X), Stack()(X))


def test_a_function_of_a_module():
    model = Net()
    assert_half_close(fpmix.wrap(lambda m, x: m(x), "fp16")(model, X), Net()(X))
    assert model.norm.mean[...].any()


def test_param_casts_and_a_bad_rule_changes_nothing():
    model = Net()
    with pytest.raises(ValueError, match="matches no parameter"):
        fpmix.wrap(model, Policy("fp16", param="fp16", rules={"tail/*": "fp32"}))
    assert model.first.kernel.dtype == jnp.float32
    wrapped = fpmix.wrap(model, Policy("fp16", param="fp16"))
    assert wrapped(X).dtype == jnp.float32
    assert (wrapped.first.kernel.dtype, wrapped.norm.mean.dtype) == (jnp.float16, jnp.float32)


class Sowing(nnx.Linear):
    def __call__(self, x):
        y = super().__call__(x)
        self.sow(nnx.Intermediate, "aux", jnp.mean(y**2))
        return y

    def parts(self):
        del self.note
        return self, self.kernel


def test_capture_gets_what_is_sown():
    model = nnx.Sequential(Sowing(8, 8, rngs=nnx.Rngs(0)), Sowing(8, 2, rngs=nnx.Rngs(1)))
    assert_half_close(*(nnx.capture(m, nnx.Intermediate)(X)[1] for m in (fpmix.wrap(model, "fp16"), model)))


def test_a_method_returns_the_models_own_parts():
    wrapped = fpmix.wrap(Sowing(8, 8, rngs=nnx.Rngs(0)), "fp16")
    wrapped.note = "x"
    itself, kernel = wrapped.parts()
    assert itself is wrapped and kernel is wrapped.kernel and not hasattr(wrapped, "note")
