"""Cases for `quantize` and `dequantize`."""

import itertools
from collections.abc import Iterator

import ml_dtypes
import numpy as np

from fpmix_kernels.backends.entry import Work
from fpmix_kernels.formats import Block, Cast, QTensor
from fpmix_kernels.formats.table import FP8_BLOCKS
from fpmix_kernels.known_answers import fp8_reference as reference
from fpmix_kernels.known_answers.case import FLOATS, Answers, Arrays, Case, Harness, exactly, spoiled, uneven

# Kernels take one path for whole squares of 128, another at an edge, and another where rows are not aligned.
_WHOLE, _EDGED, _ODD = (256, 384), (2, 144, 160), (131, 301)
# What a collective casts.
_LONG = (1, 70_003)


def cases(harness: Harness, _: Work) -> Iterator[Case]:
    for seed, block in enumerate(FP8_BLOCKS):
        # Each kind of tile meets every format with every type, and starts at a different pair.
        pairs = list(itertools.product(FLOATS, reference.DTYPES))
        kinds = itertools.islice(itertools.cycle(pairs), seed, None)

        for shape in (_WHOLE, _EDGED, _ODD):
            dtype, format = next(kinds)
            x = _values(seed, shape, dtype, block)
            yield _quantize(harness, x, format, block, with_transpose=True)
            yield _dequantize(harness, reference.quantize(x, format, block), dtype)
        for shape, poison in ((_WHOLE, np.inf), (_ODD, np.nan)):
            dtype, format = next(kinds)
            x = spoiled(uneven(seed, shape, dtype), -2, poison)
            yield _quantize(harness, x, format, block, with_transpose=True)
        for shape, turned in ((_WHOLE, False), (_ODD, False), (_WHOLE, True)):
            dtype, format = next(kinds)
            yield _quantize(harness, _values(seed, shape, dtype, block), format, block, turned=turned)
        for shape in (_WHOLE, _ODD):
            dtype, format = next(kinds)
            x = uneven(seed, shape, dtype)
            # Too small, so that some values saturate. Those that are not finite must not.
            scale = np.asarray(reference.quantize(x, format, block).scale / 4)
            x.flat[[0, 200, -2]] = np.inf, np.nan, -np.inf
            yield _quantize(harness, x, format, block, scale=scale)
            yield _dequantize(harness, reference.quantize(x, format, block, scale), dtype)
    for block in (None, (1, -1), (1, 128)):
        yield _quantize(harness, uneven(0, _LONG), "e4m3", block)


def _values(seed: int, shape: tuple[int, ...], dtype: np.dtype, block: Block) -> np.ndarray:
    """With subnormal codes and ties, and where tiles are rows, some whose scales are extreme or on a boundary."""
    x = uneven(seed, shape)
    x[..., 0, :] = np.ldexp(x[..., 0, :], -(np.arange(shape[-1]) % 32))
    x[..., 1, :] = np.arange(shape[-1]) % 32
    x[..., 2, :] = 0
    x[..., 3, :], x[..., 4, :] = 7, 7 * (1 + ml_dtypes.finfo(dtype).eps.astype(float))
    if dtype != np.float16 and block is not None and block[0] == 1:
        x[..., 5, :] = np.ldexp(x[..., 5, :], -126)
        x[..., 6, :32] = np.ldexp(x[..., 6, :32], 118)
    return x.astype(dtype)


def _quantize(
    harness: Harness,
    x: np.ndarray,
    format: str,
    block: Block,
    *,
    with_transpose: bool = False,
    turned: bool = False,
    scale: np.ndarray | None = None,
) -> Case:
    """If `turned`, the kernel is given a transposed view, for which torch asks it for the second output alone."""
    sides = ("", "transposed ") if with_transpose else ("",)

    def call(inputs: Arrays) -> Arrays:
        given = inputs["x"].mT if turned else inputs["x"]
        made = harness.quantize(given, Cast(format, block), inputs.get("scale"), with_transpose)
        outputs: Arrays = {}
        for side, q in zip(sides, made, strict=False):
            assert q is not None
            outputs |= {f"{side}codes": q.data, f"{side}scales": q.scale}
        return outputs

    def answers(_: Arrays) -> Answers:
        for side in sides:
            q = reference.quantize(x.mT if side or turned else x, format, block, scale)
            yield f"{side}scales", exactly(q.scale, np.float32)
            yield f"{side}codes", exactly(q.data, q.data.dtype)

    inputs = {"x": x} if scale is None else {"x": x, "scale": scale}
    return Case(f"{x.dtype} {x.shape} to {format} in tiles of {block}", inputs, call, answers)


def _dequantize(harness: Harness, q: QTensor, dtype: np.dtype) -> Case:
    def call(inputs: Arrays) -> Arrays:
        given = QTensor(inputs["data"], inputs["scale"], q.block)
        return {"values": harness.dequantize(given, dtype.name)}

    return Case(
        f"{q.data.dtype} {q.data.shape} in tiles of {q.block} to {dtype}",
        {"data": q.data, "scale": q.scale},
        call,
        lambda _: [("values", exactly(reference.dequantize(q), dtype))],
    )
