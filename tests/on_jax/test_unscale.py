import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from fpmix import ScalerState, ScaleRule, ops
from fpmix_kernels.backends.portable.scaling import rounded_exactly
from support import assert_close, assert_same_bits, normal, python, unscaled

DTYPES = [np.float32, np.float16, jnp.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("add_dtype", [None, *DTYPES])
@pytest.mark.exact_bits
def test_matches_numpy(kernel_or_pallas, dtype, add_dtype):
    shapes = [(), (0, 3), (15,), (3, 11), (70_001,)]
    grads = [normal(i, *shape, dtype=dtype) for i, shape in enumerate(shapes)]
    addends = [None if add_dtype is None else normal(9, *shape, dtype=add_dtype) for shape in shapes]
    options = {} if add_dtype is None else {"add_to": addends, "add_scale": 7.0}
    results, found_inf, norm = jax.jit(lambda g: ops.unscale(g, 1000.0, **options))(grads)
    expected = [unscaled(g, 1000.0, a, 7.0) for g, a in zip(grads, addends, strict=True)]
    assert_same_bits(results, expected)
    assert not found_inf
    assert_close(norm, np.sqrt(sum(np.sum(x.astype(np.float64) ** 2) for x in expected)))


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_finds_one_bad_value_anywhere(kernel_or_pallas, bad):
    check = jax.jit(lambda g: ops.unscale({"a": jnp.ones(3), "b": g}, 2.0)[1])
    for position in (0, 15, 16, 65_535, 65_536, 131_076):
        assert check(jnp.ones(131_077, jnp.float16).at[position].set(bad))
    assert not check(jnp.ones(131_077, jnp.float16))


@pytest.mark.exact_bits
def test_overflow_is_judged_on_the_result(kernel_or_pallas):
    huge = jnp.full(2, 3e38, jnp.float32)
    assert ops.unscale(huge, 0.5)[1]
    assert ops.unscale(huge, 1.0, add_to=huge)[1]
    _, found_inf, norm = ops.unscale(huge, 2.0)
    assert not found_inf
    assert_close(norm, 1.5e38 * np.sqrt(2))


@pytest.mark.exact_bits
def test_a_norm_of_tiny_values_does_not_vanish(kernel_or_pallas):
    assert_close(ops.unscale(jnp.full(4, 1e-30, jnp.float32), 1.0)[2], 2e-30)


def test_complex(backend):
    result, found_inf, norm = ops.unscale(jnp.array([4 + 8j], jnp.complex64), 4.0)
    assert (result[0], found_inf) == (1 + 2j, False)
    assert_close(norm, np.sqrt(5))
    assert ops.unscale(jnp.array([complex(1, np.inf)], jnp.complex64), 4.0)[1]


def test_other_leaves_pass_through(backend):
    tree = {"none": None, "int": jnp.arange(3), "float0": np.zeros(2, jax.float0), "x": jnp.array(8.0)}
    result, found_inf, norm = ops.unscale(tree, 4.0)
    assert result["none"] is None and result["int"] is tree["int"] and result["float0"] is tree["float0"]
    assert (result["x"], found_inf, norm) == (2, False, 2)
    assert ops.unscale({}, 4.0) == ({}, False, 0)


def test_float64_stays_float64(backend):
    with jax.enable_x64():
        result, found_inf, _ = ops.unscale([jnp.array([1e300, 1 + 2.0**-40]), jnp.ones(2, jnp.float32)], 4.0)
        assert_same_bits(result, [np.array([1e300, 1 + 2.0**-40]) / 4, np.full(2, 0.25, np.float32)])
        assert not found_inf


@pytest.mark.parametrize("scale", [0.0, -1.0, np.inf, np.nan, 2.0**127])
def test_an_unusable_scale_never_passes_for_a_clean_step(backend, scale):
    assert ops.unscale(jnp.ones(3), jnp.float32(scale))[1]
    with pytest.raises(ValueError, match="scale must lie"):
        ops.unscale(jnp.ones(3), scale)


def test_vmap(backend):
    grads = jnp.array([[2.0, 4.0], [np.inf, 1.0]])
    results, found_inf, norm = jax.vmap(ops.unscale)(grads, jnp.array([2.0, 4.0]))
    assert results.tolist() == [[1, 2], [np.inf, 0.25]] and found_inf.tolist() == [False, True]
    assert_close(norm[0], np.sqrt(5))
    state = ScalerState(8.0, 0, 1, False, 0.0, 0, 0)
    assert jax.vmap(lambda bad: ops.update_scale(state, bad, ScaleRule()))(found_inf).loss_scale.tolist() == [8, 4]


def test_shard_map(backend, mesh):
    @jax.shard_map(mesh=mesh, in_specs=(P("x"), P()), out_specs=(P("x"), P(), P("x")))
    def run(part, whole):
        (part, whole), found_inf, _ = ops.unscale((part, whole), 2.0)
        assert [set(jax.typeof(x).manual_axis_type.varying) for x in (part, whole, found_inf)] == [{"x"}, set(), {"x"}]
        return part, whole, found_inf[None]

    part, whole, found_inf = jax.jit(run)(jnp.array([2.0, np.nan]), jnp.array([6.0]))
    assert (part[0], whole[0], found_inf.tolist()) == (1, 3, [False, True])


def test_sharded_jit_gathers_nothing(mesh):
    grad = jax.device_put(jnp.ones(64), NamedSharding(mesh, P("x")))
    compiled = jax.jit(ops.unscale).lower(grad, jnp.float32(2)).compile()
    assert "all-gather" not in compiled.as_text()
    assert compiled(grad, jnp.float32(2))[2] == pytest.approx(4)


def test_is_differentiable(backend):
    assert jax.grad(lambda g: ops.unscale(g, 4.0)[0].sum())(jnp.ones(2)).tolist() == [0.25, 0.25]


def test_does_not_change_its_input(backend):
    grad = jnp.full(100, 8.0)
    ops.unscale(grad, 4.0)
    jax.jit(ops.unscale)(grad, 4.0)
    assert (grad == 8).all()


def test_one_device_goes_native_and_in_place():
    code = """
import jax, fpmix
c = jax.jit(fpmix.ops.unscale, donate_argnums=0).lower([jax.numpy.ones(1 << 16)], 2.0).compile()
print("fpmix_unscale" in c.as_text(), c.memory_analysis().temp_size_in_bytes < 1 << 14)"""
    assert python(code).split()[-2:] == ["True", "True"]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.unscale([x, "x"], 2.0), TypeError, r"grads\[1\]"),
        (lambda x: ops.unscale(x, x), ValueError, "scale must be a scalar"),
        (lambda x: ops.unscale([x], 2.0, add_to={"a": x}), ValueError, "structure of grads"),
        (lambda x: ops.unscale([x], 2.0, add_to=[x[:1]]), ValueError, r"add_to\[0\]"),
        (lambda x: ops.unscale(x, 2.0, add_scale=3.0), ValueError, "add_to, which is missing"),
        (lambda x: ops.unscale(x.astype(jnp.float8_e5m2), 2.0), TypeError, "Cast it"),
        (lambda x: ops.unscale(x, 2.0, backend="fast"), ValueError, "Choose from: native, portable"),
        (lambda x: ops.update_scale({}, True, ScaleRule()), TypeError, "ScalerState"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(jnp.ones(2))


def test_no_values_have_a_norm_of_zero(kernel_or_pallas):
    for tree in ([], [jnp.zeros(0)], [jnp.ones(3, int)]):
        assert [float(x) for x in ops.unscale(tree, 2.0)[1:]] == [0, 0]


@pytest.mark.parametrize("off", range(-2, 3))
@pytest.mark.exact_bits
def test_a_rough_reciprocal_is_rounded_exactly(off):
    x = np.concatenate(
        [np.exp(10 * normal(0, 10_000)), (np.arange(-9, 9, dtype=np.int32) + (127 << 23)).view(np.float32)]
    )
    rough = ((1 / x).view(np.int32) + off).view(np.float32)
    assert_same_bits(jax.jit(rounded_exactly, static_argnums=0)(jnp, x, rough), 1 / x)


def test_the_reciprocal_is_corrected_once_for_all_gradients():
    def integer_steps(count):
        grads = [jnp.ones(size) for size in range(2, 2 + count)]
        program = jax.jit(lambda grads, scale: ops.unscale(grads, scale, backend="portable")[0]).lower(grads, 3.0)
        return program.compile().as_text().count(" or(")

    assert 0 < integer_steps(6) == integer_steps(2)


def test_update_scale_needs_no_kernel(backend):
    rule = ScaleRule(growth_interval=2, hysteresis=1)
    state, scales = ScalerState(8.0, 0, 1, False, 0.0, 0, 0), []
    for found_inf in (True, False, False):
        state = ops.update_scale(state, found_inf, rule)
        scales.append(float(state.loss_scale))
    assert scales == [4, 4, 8] and state.skipped_steps == 1
    assert "custom_call" not in jax.jit(lambda state: ops.update_scale(state, True, rule)).lower(state).as_text()
