"""The CUDA Adam's quick step against the CPU's kernel, on both sides of each limit that it has."""

import copy
import ctypes
import struct

import ml_dtypes
import numpy as np
import pytest

from builds import needs_the_shim
from fpmix_kernels import abi
from fpmix_kernels.backends.native import library
from support import assert_same_bits

pytestmark = needs_the_shim

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
TYPES = {"float32": abi.F32, "bfloat16": abi.BF16, "float8_e4m3fn": abi.E4M3, "uint8": abi.U8, "int16": abi.I16}
SETTINGS = {"lr": 1e-2, "m_rate": 0.1, "v_rate": 1e-3, "eps": 1e-8, "eps_root": 0.0, "decay": 0.1}
# A warp takes four blocks, and steps all of them quickly or none.
WARP = 4 * 128

every_type = pytest.mark.parametrize(
    ("v_dtype", "grad_dtype"), [(v, grad) for v in (np.uint8, np.int16) for grad in (BF16, E4M3, np.float32)]
)


def parameter(rng, v_dtype, grad_dtype, sizes):
    """A row for each size, which is that of its gradients and of its sqrt(v)."""
    shape, sizes = (len(sizes), WARP), np.array(sizes)[:, None]
    grad = rng.standard_normal(shape) * np.exp2(rng.integers(-4, 1, shape)) * (rng.random(shape) < 0.8)
    top = np.iinfo(v_dtype).max
    with np.errstate(over="ignore"):
        return {
            "weight": (rng.standard_normal(shape) * (rng.random(shape) < 0.9)).astype(BF16),
            "m": (rng.integers(-127, 128, shape) * (rng.random(shape) < 0.8)).astype(np.int8),
            "v": np.ceil(top ** rng.random(shape)).astype(v_dtype),
            "m_scale": rng.uniform(0.1, 3, (len(sizes), 4)).astype(np.float32),
            "v_scale": (rng.uniform(1, 2, (len(sizes), 4)) * sizes).astype(np.float32),
            "grad": (grad if grad_dtype == E4M3 else grad * sizes).astype(grad_dtype),
            "grad_scale": np.repeat(sizes, 4, axis=1).astype(np.float32),
        }


def step(kernels, arrays, *, steps=9, scale=3.0, factor=0.7, flags=abi.DECOUPLED, **settings):
    scalars = np.array(list((SETTINGS | settings).values()), np.float32), np.array([steps], np.int32)
    types = [TYPES[arrays[name].dtype.name] for name in ("weight", "grad", "v")]
    addresses = [x.ctypes.data for x in (*arrays.values(), *scalars)]
    item = struct.pack("17q", *addresses, *arrays["weight"].shape, *types, flags, 5, 0)
    verdict = ctypes.c_float(scale), ctypes.c_float(factor), ctypes.c_uint8(0), ctypes.c_int32(7)
    kernels.fpmix_adam(item, 1, *map(ctypes.byref, verdict), ctypes.byref(abi.Context(count=1)))


@pytest.fixture
def compare(emulated_library):
    """Steps on both libraries, and returns how many warps took the quick step."""
    votes = (ctypes.c_int * 2).in_dll(emulated_library, "shim_votes")

    def compare(arrays, **options):
        expected, before = copy.deepcopy(arrays), votes[1]
        step(emulated_library, arrays, **options), step(library.host(), expected, **options)
        assert_same_bits(arrays, expected)
        return votes[1] - before

    return compare


@every_type
def test_ordinary_values_take_the_quick_step(compare, v_dtype, grad_dtype):
    # More than one chunk, and a last one that is short.
    arrays = parameter(np.random.default_rng(0), v_dtype, grad_dtype, np.exp2(np.arange(75) % 20 - 8))
    assert compare(arrays) == compare(arrays, steps=10, flags=abi.MAXIMIZE) == 75
    # With no gradient, every sqrt(v) stays next to a code, where the whole part of a root is hardest to get right.
    arrays["grad"][:] = 0
    assert compare(arrays) == 75


def test_the_first_step_and_a_short_last_warp(compare):
    arrays = parameter(np.random.default_rng(1), np.uint8, BF16, [1.0] * 3)
    arrays["grad"][arrays["grad"] == 0] = 1
    for name in ("m", "v", "m_scale", "v_scale"):
        arrays[name][:] = 0
    eleven_blocks = {name: x.reshape(12, -1)[:11] for name, x in arrays.items()}
    assert compare(eleven_blocks, steps=0) == 2
    assert not arrays["v"][-1, -128:].any()


@every_type
def test_every_size_of_value(compare, v_dtype, grad_dtype):
    arrays = parameter(np.random.default_rng(2), v_dtype, grad_dtype, np.exp2(np.arange(-126, 124, 3.0)))
    assert 10 < compare(arrays) < 30


# The first elements of a row, with which the quick step must not go on.
SPECIAL = [
    *({"weight": x} for x in (np.inf, -np.inf, np.nan, [1, 1, 1, np.inf])),
    *({name: x} for name in ("m_scale", "v_scale") for x in (np.inf, np.nan, 2.0**127, 2.0**-119)),
    {"grad": np.nan},
    {"grad": 0, "v": 0},
]
SPECIAL_IN_FP8 = [{"grad_scale": x} for x in (1.3, 2.0**-64, np.nan)]
SPECIAL_IN_FLOATS = [
    {"grad": 2.0**70},
    {"grad": 2.0**-44, "v": 0},
    *({"grad": x, "m": 0, "weight": 0} for x in (2.0**-115, -(2.0**-115))),
]


@every_type
def test_a_special_value_sends_its_warp_alone_to_the_general_step(compare, v_dtype, grad_dtype):
    arrays = parameter(np.random.default_rng(3), v_dtype, grad_dtype, [1.0] * 24)
    changes = SPECIAL + (SPECIAL_IN_FP8 if grad_dtype == E4M3 else SPECIAL_IN_FLOATS)
    for row, change in enumerate(changes):
        for name, values in change.items():
            arrays[name][row, : np.size(values)] = values
    assert compare(arrays) == 24 - len(changes)


@pytest.mark.parametrize(
    ("quick", "options"),
    [
        (True, {"eps": 0.0, "m_rate": 1.0, "v_rate": 0.75, "lr": 0.0}),
        (True, {"m_rate": 2.0**-19, "v_rate": 2.0**-20, "steps": 0, "eps": 1.0}),
        (True, {"lr": 2.0**100, "decay": 1.0, "steps": 2**31 - 2}),
        (True, {"scale": 2.0**-10, "factor": 0.0}),
        (False, {"flags": abi.COUPLED}),
        (False, {"flags": abi.NESTEROV}),
        (False, {"eps_root": 1e-3}),
        (False, {"v_rate": 1.0}),
        (False, {"m_rate": 0.0}),
        (False, {"lr": np.nan}),
        (False, {"decay": 1e38, "lr": 0.0}),
        (False, {"scale": 2.0**100, "factor": 2.0**100}),
    ],
)
def test_settings(compare, quick, options):
    for v_dtype, grad_dtype in ((np.uint8, E4M3), (np.int16, BF16)):
        assert compare(parameter(np.random.default_rng(4), v_dtype, grad_dtype, [1.0] * 4), **options) == 4 * quick


@pytest.mark.parametrize("name", ["weight", "m", "v", "grad"])
def test_a_misaligned_array_takes_the_general_step(compare, name):
    arrays = parameter(np.random.default_rng(5), np.uint8, BF16, [1.0] * 2)
    x = arrays[name]
    arrays[name] = np.concatenate([x.ravel()[:1], x.ravel()])[1:].reshape(x.shape)
    assert compare(arrays) == 0
