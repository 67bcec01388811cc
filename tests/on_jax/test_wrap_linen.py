import pickle

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn

import fpmix
from fpmix import Policy
from support import assert_close, assert_same_bits, normal, relative_error

X, KEY = jnp.asarray(normal(0, 2, 5, 8)), jax.random.key(0)


class Net(nn.Module):
    def setup(self):
        self.first, self.head = nn.Dense(8, dtype=jnp.float32), nn.Dense(3)
        self.norm, self.drop = nn.BatchNorm(), nn.Dropout(0.5)

    def encode(self, x):
        return self.first(x)

    def __call__(self, x, train=False):
        x = self.drop(self.norm(self.encode(x), use_running_average=not train), deterministic=not train)
        self.sow("intermediates", "kept", x != 0)
        return self.head(x)


def assert_half_close(actual, expected):
    assert 1e-5 < relative_error(actual, expected) < 3e-3


def test_keeps_kind_and_variables():
    wrapped = fpmix.wrap(Net(), "fp16")
    variables = Net().init(KEY, X)
    assert isinstance(wrapped, Net)
    assert jax.tree.structure(wrapped.init(KEY, X)) == jax.tree.structure(variables)
    assert_same_bits(wrapped.init(KEY, X), variables)
    assert_half_close(jax.jit(wrapped.apply)(variables, X), Net().apply(variables, X))
    assert_same_bits(pickle.loads(pickle.dumps(wrapped)).apply(variables, X), wrapped.apply(variables, X))
    assert_same_bits(fpmix.wrap(wrapped, "fp32").apply(variables, X), Net().apply(variables, X))


def test_state_advances_as_without_the_wrap():
    variables = Net().init(KEY, X)
    options = {"train": True, "mutable": ["batch_stats", "intermediates"], "rngs": {"dropout": KEY}}
    output, state = fpmix.wrap(Net(), "fp16").apply(variables, X, **options)
    expected, expected_state = Net().apply(variables, X, **options)
    assert_half_close(output, expected)
    assert_close(state["batch_stats"], expected_state["batch_stats"], atol=1e-4)
    assert_same_bits(state["intermediates"], expected_state["intermediates"])


@pytest.mark.parametrize("method", ["encode", Net.encode, lambda net, x: net.first(x)])
def test_method(method):
    variables = Net().init(KEY, X)
    output = fpmix.wrap(Net(), "fp16").apply(variables, X, method=method)
    assert_half_close(output, Net().apply(variables, X, method=method))
    assert_same_bits(fpmix.wrap(Net(), "fp16").bind(variables).encode(X), output)


@pytest.mark.parametrize("style", ["compact", "field"])
def test_as_a_submodule(style):
    def build(wrap):
        class Outer(nn.Module):
            @nn.compact
            def __call__(self, x):
                shared = wrap(nn.Sequential([nn.Dense(8, parent=None), nn.Dropout(0.5, deterministic=False)]))
                return nn.Dense(8)(shared(shared(x)))

        return Outer() if style == "compact" else nn.Sequential([wrap(Net()), nn.Dense(2)])

    plain, wrapped = build(lambda m: m), build(lambda m: fpmix.wrap(m, Policy("fp32", rules={"*kernel": "fp16"})))
    variables = plain.init(KEY, X)
    assert jax.tree.structure(wrapped.init(KEY, X)) == jax.tree.structure(variables)
    assert_same_bits(wrapped.init(KEY, X), variables)
    assert_half_close(*(m.apply(variables, X, rngs={"dropout": KEY}) for m in (wrapped, plain)))


def test_explain_names_lifted_and_tied_weights():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.jit(nn.Dense)(8, name="dense")(nn.MultiHeadAttention(2, name="attention")(x)), None

    class Model(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            embed = nn.Embed(11, 8, name="embed")
            layers = nn.scan(nn.remat(Layer), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
            return embed.attend(layers(name="layers")(embed(tokens), None)[0])

    tokens = jnp.zeros((2, 5), int)
    policy = Policy("fp16", rules={"*/query/*": "bf16", "embed/*": "fp32"})
    assert [(row.path, row.precision) for row in fpmix.explain(Model(), policy, tokens).rows] == [
        ("layers/attention/query/kernel", "bf16"),
        ("layers/attention/key/kernel", "fp16"),
        ("layers/attention/value/kernel", "fp16"),
        (None, "fp16"),
        (None, "fp16"),
        ("layers/attention/out/kernel", "fp16"),
        ("layers/dense/kernel", "fp16"),
        ("embed/embedding", "fp32"),
    ]
    params = Model().init(KEY, tokens)
    grads = [jax.grad(lambda p, m=m: m.apply(p, tokens).sum())(params) for m in (fpmix.wrap(Model(), policy), Model())]
    assert_half_close(*grads)


def test_param_sets_the_stored_type_and_boxes_survive():
    model = nn.Dense(3, kernel_init=nn.with_partitioning(nn.initializers.normal(), ("x", None)))
    wrapped = fpmix.wrap(model, Policy("fp16", param="bf16", rules={"kernel": "fp32"}))
    variables = wrapped.init(KEY, X)
    assert variables["params"]["kernel"].names == ("x", None)
    assert {x.dtype.name for x in jax.tree.leaves(variables)} == {"bfloat16"}
    assert_same_bits(wrapped.apply(variables, X), model.apply(variables, X))


def test_a_rule_that_matches_nothing_raises_at_init():
    with pytest.raises(ValueError, match=r"write 'head/\*'"):
        fpmix.wrap(Net(), Policy("fp16", rules={"head": "fp32"})).init(KEY, X)
