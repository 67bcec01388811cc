"""`quantize` and `dequantize` against ml_dtypes: so the same bits in both frameworks, on every kernel."""

import ml_dtypes
import numpy as np
import pytest

import fp8_reference as reference
from fp8_reference import BLOCKS, DTYPES, wide
from support import assert_same_bits, flushed, to_numpy

FLOATS = [np.float32, np.float16, ml_dtypes.bfloat16]


def boundaries(format):
    """Each FP8 value and each midpoint, with the float32 values on either side."""
    values = np.unique(np.abs(np.arange(256, dtype=np.uint8).view(DTYPES[format]).astype(np.float32)))
    values = values[np.isfinite(values)]
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2])
    points = np.concatenate([points, np.nextafter(points, -1), np.nextafter(points, 1e9), [3e38, np.inf, np.nan]])
    return np.concatenate([points, -points]).astype(np.float32)


@pytest.mark.parametrize("format", DTYPES)
@pytest.mark.exact_bits
def test_every_half_value_and_rounding_boundary(fw, kernel, format):
    codes = np.arange(2**16, dtype=np.uint16)
    for x in (codes.view(np.float16), codes.view(ml_dtypes.bfloat16), boundaries(format)):
        for scale in (1.0, 2.0**-7, 2.0**-126, 2.0**126):
            q = fw.ops.quantize(fw.array(x), format, scale=scale, backend=kernel)
            assert_same_bits((q.data, q.scale), (reference.cast(x, format, scale), np.float32(scale)))


@pytest.mark.parametrize("architecture", ["800", "900"])
@pytest.mark.parametrize("format", DTYPES)
def test_every_half_value_and_code_with_and_without_the_gpus_fp8_conversion(
    fw, emulated, monkeypatch, architecture, format
):
    monkeypatch.setenv("SHIM_ARCHITECTURE", architecture)
    for dtype in FLOATS[1:]:
        # Neighbours share a tile along the rows, and values of very different sizes share one in the transpose.
        x = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(256, 256)
        pair = fw.ops.quantize(fw.array(x), format, block=(1, 32), with_transpose=True)
        for q, source in zip(pair, (x, x.T), strict=True):
            assert_same_bits((q.data, q.scale), reference.quantize(source, format, (1, 32))[:2])
        for scale in (1.0, 2.0**-126):
            assert_same_bits(fw.ops.quantize(fw.array(x), format, scale=scale).data, reference.cast(x, format, scale))
    x = boundaries(format)
    assert_same_bits(fw.ops.quantize(fw.array(x), format, scale=1.0).data, reference.cast(x, format, 1.0))
    codes = np.arange(256, dtype=np.uint8).view(DTYPES[format])
    q = fw.ops.QTensor(fw.array(codes), fw.array(np.float32(0.5)))
    assert_same_bits(fw.ops.dequantize(q), codes.astype(np.float32) / 2)


@pytest.mark.parametrize("format", DTYPES)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.exact_bits
def test_dequantize_every_code_at_every_scale(fw, kernel, format, dtype):
    codes = np.tile(np.arange(256, dtype=np.uint8).view(DTYPES[format]), (253, 1))
    scales = (2.0 ** np.arange(-126, 127)[:, None]).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = flushed(codes.astype(np.float64) * scales).astype(dtype)
    q = fw.ops.QTensor(fw.array(codes), fw.array(scales), (1, -1))
    assert_same_bits(fw.ops.dequantize(q, fw.dtype(dtype), backend=kernel), expected)


@pytest.mark.parametrize("format", DTYPES)
@pytest.mark.exact_bits
def test_the_scale_at_every_exponent(fw, kernel, format):
    mantissas = [0, 1, 0x5FFFFF, 0x600000, 0x600001, 0x7FFFFF]
    x = (np.arange(256)[:, None] << 23 | mantissas).astype(np.uint32).view(np.float32).reshape(-1, 1)
    q = fw.ops.quantize(fw.array(-x), format, block=(1, -1), backend=kernel)
    assert_same_bits((q.data, q.scale), reference.quantize(-x, format, (1, -1))[:2])


SHAPES = [(1,), (70,), (3, 33), (130, 515), (2, 3, 129, 17), (2, 33_000), (0, 5), (4, 0)]


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.slow_with("portable")
def test_every_tile_and_shape(frameworks, kernel, block):
    for seed, shape in enumerate(SHAPES):
        x, format = wide(seed, *shape, dtype=FLOATS[seed % 3]), list(DTYPES)[seed % 2]
        codes, scales, spread = reference.quantize(x, format, block)
        transposed = (
            reference.quantize(x.mT, format, block)[:2] if (x.ndim > 1 and x.size < 66_000) or seed == 3 else None
        )
        for fw in frameworks:
            q = fw.ops.quantize(fw.array(x), format, block=block, backend=kernel)
            assert q.block == block
            assert_same_bits((q.data, q.scale), (codes, scales))
            assert_same_bits(fw.ops.dequantize(q, backend=kernel), (codes.astype(float) * spread).astype(np.float32))
            again = fw.ops.quantize(fw.array(x), format, block=block, scale=q.scale, backend=kernel)
            assert_same_bits(again.data, codes)
            if transposed:
                q, qt = fw.ops.quantize(fw.array(x), format, block=block, with_transpose=True, backend=kernel)
                assert_same_bits((q.data, q.scale, qt.data, qt.scale), (codes, scales, *transposed))


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("format", DTYPES)
@pytest.mark.exact_bits
def test_a_non_finite_value_spoils_its_own_tile_and_no_other(fw, kernel, format, bad):
    x = np.ones((2, 70), np.float32)
    x[1, 40] = bad
    values = to_numpy(fw.ops.dequantize(fw.ops.quantize(fw.array(x), format, block=(1, 32), backend=kernel)))
    x[1, 32:64] = np.nan
    assert_same_bits(values, x)


@pytest.mark.parametrize("amax", [0, 1e-38, 1e-45, 2e-38, 3e38])
@pytest.mark.parametrize("format", DTYPES)
@pytest.mark.exact_bits
def test_extreme_magnitudes_stay_finite(fw, backend, format, amax):
    x = np.array([amax, -amax / 2, 0], np.float32)
    q = fw.ops.quantize(fw.array(x), format)
    assert 0 < float(q.scale) < np.inf
    np.testing.assert_allclose(to_numpy(fw.ops.dequantize(q)), flushed(x), rtol=0.13)


def test_a_scalar(fw, backend):
    data, scale, block = fw.ops.quantize(fw.array(np.float32(3)), "e4m3")
    assert (float(data), float(scale), block) == (384, 2**-7, None)


@pytest.mark.slow_with("portable")
@pytest.mark.exact_bits
def test_compiled_and_mapped(fw, backend):
    x = wide(0, 3, 5, 70)

    def round_trip(x):
        return fw.ops.dequantize(fw.ops.quantize(x, "e4m3", block=(1, 32)))

    expected = reference.rounded(x, "e4m3", (1, 32)).astype(np.float32)
    assert_same_bits(fw.compile(round_trip)(fw.array(x)), expected)
    assert_same_bits(fw.vmap(round_trip)(fw.array(x)), expected)
    # Where its value cannot be checked, a scale that is no power of two gives NaN.
    q = fw.vmap(lambda x, s: fw.ops.quantize(x, "e4m3", scale=s))(fw.array(x), fw.array(np.float32([2, 3, 0])))
    assert (
        np.isnan(to_numpy(q.data)).all((1, 2)).tolist() == np.isnan(to_numpy(q.scale)).tolist() == [False, True, True]
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops, x: ops.quantize(x, "e3m4"), "Choose from: 'e4m3', 'e5m2'"),
        (lambda ops, x: ops.quantize(x, "e4m3", block=(1, 64)), r"Choose from: None, \(1, -1\)"),
        (lambda ops, x: ops.quantize(x[0, 0], "e4m3", block=(1, 32)), "at least one axis"),
        (lambda ops, x: ops.quantize(x > 0, "e4m3"), "x must be float32"),
        (lambda ops, x: ops.quantize(x, "e4m3", scale=3.0), "power of two"),
        (lambda ops, x: ops.quantize(x, "e4m3", scale=0 * x[0, 0]), "power of two"),
        (lambda ops, x: ops.quantize(x, "e4m3", scale=2.0, block=(1, 32)), r"needs \(4, 5\)"),
        (lambda ops, x: ops.quantize(x[0], "e4m3", with_transpose=True), "two axes"),
        (lambda ops, x: ops.dequantize(x), "must be a QTensor"),
        (lambda ops, x: ops.dequantize(ops.QTensor(x, x[0, 0])), "must be float8"),
        (lambda ops, x: ops.dequantize(ops.QTensor(ops.quantize(x, "e4m3").data, x[0])), "q.scale has shape"),
        (lambda ops, x: ops.dequantize(ops.quantize(x, "e4m3"), (x > 0).dtype), "dtype must be"),
    ],
)
def test_bad_input(fw, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(fw.ops, fw.array(np.ones((4, 130), np.float32)))
