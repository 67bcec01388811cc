"""What wrapped modules borrow of Flax. A failure here means that Flax has changed it."""

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import nnx

from fpmix._compat import linen as internals
from fpmix._compat.classes import change_class
from fpmix._compat.nnx import attributes

VARIABLES = {"params": {"gain": jnp.float32(3)}, "counts": {"calls": 0}}


class Gain(nn.Module):
    @nn.compact
    def __call__(self, x, *, offset=0):
        self.variable("counts", "calls", int).value += 1
        return self.param("gain", lambda _: jnp.float32(3)) * x + offset

    @nn.nowrap
    def helper(self):
        return self.name


class Negated(Gain):
    def __call__(self, x):
        return -super().__call__(x)


def test_a_linen_copy_takes_its_originals_place():
    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return internals.copy_as(Gain(), Negated)(x)

    output, variables = Outer().init_with_output(jax.random.key(0), 2)
    assert output == -6 and list(variables["params"]) == ["Gain_0"]


def test_nowrap_leaves_its_mark():
    assert internals.is_nowrap(Gain.helper) and not internals.is_nowrap(Gain.__call__)


def test_flaxs_fp8_layers_keep_their_scales_in_this_collection():
    layer = nn.Dense(2, dot_general_cls=nn.Fp8DirectDotGeneralOp)
    variables = jax.eval_shape(layer.init, jax.random.key(0), jnp.ones((1, 2)))
    assert set(variables) == {"params", internals.FP8_STATE_COLLECTION}


def test_a_lifted_method_runs_on_the_variables_that_the_transform_gives_it():
    def tenfold(run, make_scopes, collect, variables, rngs, *args, **kwargs):
        params, others = variables
        assert jax.tree.leaves(params) == [3] and jax.tree.leaves(others) == [0]
        scopes = make_scopes((jax.tree.map(lambda x: 10 * x, params), others), rngs)
        return run(scopes, *args, **kwargs), collect(scopes)

    method = internals.lifted(tenfold, Gain.__call__)
    assert Gain().apply(VARIABLES, 2, offset=1, method=method, mutable="counts") == (61, {"counts": {"calls": 1}})


def test_a_linen_module_can_change_its_class():
    module = Gain()
    change_class(module, Negated)
    assert module.apply(VARIABLES, 2, mutable="counts")[0] == -6


class Holder(nnx.Module):
    def __init__(self):
        self.weight, self.label = nnx.Param(jnp.ones(1)), "static"
        self.tied = self.weight


def test_an_nnx_module_can_change_its_class():
    class Subclass(Holder):
        pass

    module = Holder()
    change_class(module, Subclass)
    assert type(nnx.merge(*nnx.split(module))) is type(jax.tree.map(jnp.negative, module)) is Subclass


def test_an_nnx_modules_attributes_are_its_own_and_no_more():
    module = Holder()
    for each in (module, nnx.clone(module), jax.tree.map(jnp.negative, module)):
        assert sorted(attributes(each)) == ["label", "tied", "weight"]
    assert sorted(attributes(nnx.List([module]))) == ["0", "_length"]
