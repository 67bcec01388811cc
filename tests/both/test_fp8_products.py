"""`matmul_nt` and `dot`."""

import dataclasses
import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import fp8_reference as reference
import fpmix_torch
from fp8_reference import BLOCKS, RECIPES, wide
from fpmix import Recipe
from fpmix_core.policy.recipe import spec_of
from support import DEVICE, PRODUCT_ERROR, assert_same_bits, normal, relative_error, to_numpy


def in_order(a, b):
    """Each sum taken over K in order, in float32."""
    total = np.zeros((len(a), len(b)), np.float32)
    for column_a, column_b in zip(a.T.astype(np.float32), b.T.astype(np.float32), strict=True):
        total += np.outer(column_a, column_b)
    return total


SIZES = [(1, 1, 1), (8, 70, 600), (7, 17, 31), (13, 33, 257), (270, 130, 530), (5, 1100, 40), (0, 3, 4), (3, 4, 0)]


TILES = [*zip(BLOCKS, BLOCKS, strict=True), ((1, 128), (128, 128)), (None, (1, 32))]
FORMATS = [("e4m3", "e4m3"), ("e5m2", "e4m3"), ("e4m3", "e5m2")]


@pytest.mark.parametrize("tiles", TILES, ids=str)
@pytest.mark.slow_with("portable", "pallas")
def test_matmul_nt(frameworks, kernel_or_pallas, tiles, request):
    if kernel_or_pallas == "pallas" and (1, 32) in tiles:
        pytest.skip("the Pallas product takes no tiles of 32")
    on_the_cpus_kernel = kernel_or_pallas == "native" and DEVICE == "cpu" and "emulated" not in request.node.name
    for m, n, k in SIZES:
        operands = list(zip((wide(0, m, k), wide(1, n, k)), FORMATS[TILES.index(tiles) % 3], tiles, strict=True))
        a, b = (reference.rounded(*operand) for operand in operands)
        for fw in frameworks:
            result = fw.ops.matmul_nt(*(fw.ops.quantize(fw.array(x), f, block=t) for x, f, t in operands))
            if on_the_cpus_kernel:
                assert_same_bits(result, in_order(a, b))
            assert np.all(np.abs(to_numpy(result) - a @ b.T) <= 10 * PRODUCT_ERROR * (np.abs(a) @ np.abs(b).T))


def test_sums_depend_on_no_thread_count_or_batch_size():
    ops, threads = fpmix_torch.ops, torch.get_num_threads()
    x, w = torch.tensor(wide(0, 300, 1500)), torch.tensor(wide(1, 1500, 200))
    expected = ops.dot(x, w, "rowwise", backend="native")
    try:
        for count, rows in itertools.product((1, 3, 8), (1, 9, 300)):
            torch.set_num_threads(count)
            assert_same_bits(ops.dot(x[:rows], w, "rowwise", backend="native"), expected[:rows])
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.exact_bits
def test_a_half_result_is_rounded_once(fw, kernel_or_pallas, dtype):
    a, b = (fw.ops.quantize(fw.array(normal(i, 21, 50)), "e4m3") for i in range(2))
    full = to_numpy(fw.ops.matmul_nt(a, b))
    assert_same_bits(fw.ops.matmul_nt(a, b, dtype=fw.dtype(dtype)), full.astype(dtype))


@pytest.mark.exact_bits
def test_extreme_scales_and_nan_codes(fw, kernel_or_pallas):
    a, b = (fw.ops.quantize(fw.array(np.full((2, 4), x, np.float32)), "e4m3") for x in (2.0**127, 2.0**-120))
    assert to_numpy(fw.ops.matmul_nt(a, b)).tolist() == [[512, 512]] * 2
    bad = fw.ops.quantize(fw.array(np.float32([[1, 1, np.inf, 1], [1, 1, 1, 1]])), "e4m3", scale=1.0)
    assert np.isnan(to_numpy(fw.ops.matmul_nt(bad, bad))).tolist() == [[True, True], [True, False]]


X, W, DY = wide(0, 140, 150), wide(1, 150, 135), wide(2, 140, 135)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.exact_bits
def test_dot_follows_its_recipe_with_the_same_bits_in_both(frameworks, backend_or_emulated, name):
    def dot(fw):
        return fw.with_gradients(lambda x, w: fw.ops.dot(x.reshape(2, 70, 150), w, name).reshape(140, 135), X, W, DY)

    results = list(map(dot, frameworks))
    for result in results:
        for actual, expected, exact in zip(
            result, reference.linear(X, W, DY, name), (X @ W, DY @ W.T, X.T @ DY), strict=True
        ):
            assert relative_error(actual, expected) < PRODUCT_ERROR
            assert 0.02 < relative_error(actual, exact) < 0.1
    if backend_or_emulated == "native":
        assert_same_bits(*results)


OUTLIERS = {
    "none": ((0, 0), set(RECIPES)),
    "in another row": ((1, 0), {"rowwise", "blockwise", "mxfp8"}),
    "200 columns away": ((0, 200), {"blockwise", "mxfp8"}),
    "100 columns away": ((0, 100), {"mxfp8"}),
    "beside": ((0, 20), set()),
}


@pytest.mark.parametrize("where", OUTLIERS)
def test_an_outlier_tells_the_recipes_apart(fw, where):
    """The outlier meets a zero weight, so it matters only by flushing the values that share its scale."""
    (position, survivors), x, w = OUTLIERS[where], normal(0, 2, 256), np.zeros((256, 64), np.float32)
    w[1:17] = normal(1, 16, 64)
    x[position] = 1 if where == "none" else 1e7
    for name in RECIPES:
        error = relative_error(fw.ops.dot(fw.array(x), fw.array(w), name)[0], x[0] @ w)
        assert 0.01 < error < 0.06 if name in survivors else error == 1


def test_a_recipe_can_be_varied(fw, backend):
    recipe = Recipe("rowwise", grad_format="e5m2", fp8_weight_grad=False)
    y, dx, dw = fw.with_gradients(lambda x, w: fw.ops.dot(x, w, recipe), X, W, DY)
    x, dy = (a.astype(ml_dtypes.bfloat16).astype(np.float64) for a in (X, DY))
    for actual, expected in zip(
        (y, dx, dw), (*reference.linear(X, W, DY, "rowwise", "e5m2")[:2], x.T @ dy), strict=True
    ):
        assert relative_error(actual, expected) < PRODUCT_ERROR


def test_fast_accumulation_is_the_default_where_a_recipe_has_it():
    assert [name for name in RECIPES if spec_of(Recipe(name)).fast_accumulation] == ["tensorwise", "rowwise"]
    exact = Recipe("rowwise", fast_accumulation=False)
    assert str(exact) == "fp8:rowwise, no fast accumulation"
    assert pickle.loads(pickle.dumps(exact)) == exact != Recipe("rowwise")
    assert len({Recipe("rowwise"), Recipe("rowwise", fast_accumulation=True)}) == 1


def test_a_recipe_whose_name_is_replaced_keeps_a_choice_of_accumulation_but_not_a_default():
    for old, new in itertools.permutations(RECIPES, 2):
        assert dataclasses.replace(Recipe(old, grad_format="e5m2"), name=new) == Recipe(new, grad_format="e5m2")
    exact = dataclasses.replace(Recipe("blockwise", fast_accumulation=False), name="rowwise")
    assert exact == Recipe("rowwise", fast_accumulation=False)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.exact_bits
@pytest.mark.slow_with("portable")
def test_half_models_tiny_gradients_and_empty_batches(fw, backend_or_emulated, name):
    def dot(*arrays):
        return list(map(to_numpy, fw.with_gradients(lambda x, w: fw.ops.dot(x, w, name), *arrays)))

    # As codes, these values' products are far beyond fp16's range.
    half = dot(np.ones((3, 64), np.float16), np.ones((64, 2), ml_dtypes.bfloat16), np.ones((3, 2), np.float16))
    assert_same_bits(half, [np.full((3, 2), 64, "f2"), np.full((3, 64), 2, "f2"), np.full((64, 2), 3, "bfloat16")])
    for factor in (1e-4, 1e-20):
        assert relative_error(dot(X, W, DY * np.float32(factor))[2], factor * X.T.astype(float) @ DY) < 0.1
    y, dx, dw = dot(X[:0], W, DY[:0])
    assert (y.shape, dx.shape, dw.shape, dw.any()) == ((0, 135), (0, 150), W.shape, False)
    dy = DY.copy()
    dy[3, 4] = np.inf
    assert [np.isfinite(a).all() for a in dot(X, W, dy)] == [True, False, False]


@pytest.mark.slow_with("portable")
def test_dot_compiled_and_mapped(fw, backend):
    def dot(x, w):
        return fw.ops.dot(x, w, "mxfp8")

    expected = reference.linear(X, W, DY, "mxfp8")
    for actual, wanted in zip(fw.with_gradients(fw.compile(dot), X, W, DY), expected, strict=True):
        assert relative_error(actual, wanted) < PRODUCT_ERROR
    batched = fw.with_gradients(fw.vmap(dot), *(np.stack([a, -a]) for a in (X, W)), np.stack([DY, DY]))
    for actual, wanted in zip(batched, expected, strict=True):
        assert relative_error(actual[0], wanted) < PRODUCT_ERROR


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops, q, x: ops.matmul_nt(q(x), q(x.T)), r"a\[M, K\] and b\[N, K\], not \(4, 130\) and \(130, 4\)"),
        (lambda ops, q, x: ops.matmul_nt(q(x[None]), q(x)), "use vmap"),
        (lambda ops, q, x: ops.matmul_nt(q(x), x), "b must be a QTensor"),
        (lambda ops, q, x: ops.matmul_nt(q(x, "e5m2"), q(x, "e5m2")), "two e5m2"),
        (lambda ops, q, x: ops.matmul_nt(q(x, block=(1, 32)), q(x, block=(128, 128))), "differ along K"),
        (lambda ops, q, x: ops.dot(x, x, "rowwise"), "pass its transpose"),
        (lambda ops, q, x: ops.dot(x, x.T, "delayed"), "Choose from: 'tensorwise'"),
        (lambda ops, q, x: ops.dot(x, x.T > 0, "fp8"), "w must be float32"),
        (lambda ops, q, x: Recipe("mxfp8", grad_format="bf16"), "grad_format='bf16'"),
        (lambda ops, q, x: Recipe("blockwise", fast_accumulation=True), "or use 'tensorwise' or 'rowwise'"),
        (lambda ops, q, x: Recipe("rowwise", fast_accumulation="no"), "fast_accumulation must be True or False"),
    ],
)
def test_bad_input(fw, call, message):
    def quantize(x, format="e4m3", **options):
        return fw.ops.quantize(x, format, **options)

    with pytest.raises((TypeError, ValueError), match=message):
        call(fw.ops, quantize, fw.array(np.ones((4, 130), np.float32)))
