import ml_dtypes
import numpy as np
import pytest
import torch

from fpmix_torch import ScalerState, ScaleRule, ops
from support import DEVICE, assert_close, assert_same_bits, normal, python, to_torch, unscaled

DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("add_dtype", [None, *DTYPES])
def test_matches_numpy(kernel_or_pallas, dtype, add_dtype):
    shapes = [(), (0, 3), (15,), (3, 11), (70_001,)]
    grads = [normal(i, *shape, dtype=dtype) for i, shape in enumerate(shapes)]
    addends = [None if add_dtype is None else normal(9, *shape, dtype=add_dtype) for shape in shapes]
    options = {} if add_dtype is None else {"add_to": list(map(to_torch, addends)), "add_scale": 7.0}
    expected = [unscaled(g, 1000.0, a, 7.0) for g, a in zip(grads, addends, strict=True)]
    out = [torch.empty(shape, device=DEVICE) for shape in shapes]
    for function, more in ((ops.unscale, {}), (ops.unscale_, {"out": out})):
        results, found_inf, norm = function(list(map(to_torch, grads)), 1000.0, **options, **more)
        assert_same_bits(results, expected)
        assert not found_inf
        assert_close(norm, np.sqrt(sum(np.sum(x.astype(np.float64) ** 2) for x in expected)))
    assert_same_bits(out, expected)


def test_accumulates_into_masters(kernel_or_pallas):
    total = [torch.ones(5)]
    for _ in range(3):
        _, _, norm = ops.unscale_([torch.full((5,), 8.0).half()], 4.0, add_to=total, out=total)
    assert total[0].tolist() == [7] * 5
    assert_close(norm, 7 * np.sqrt(5))


def test_bfloat16_in_place_is_rounded_and_judged_as_stored(kernel_or_pallas):
    grad = normal(0, 1001, dtype=ml_dtypes.bfloat16)
    assert_same_bits(ops.unscale_(to_torch(grad), 3.0)[0], unscaled(grad, 3.0).astype(grad.dtype))
    largest = torch.tensor([torch.finfo(torch.bfloat16).max], dtype=torch.bfloat16)
    assert ops.unscale_(largest, 0.997)[1]


LAYOUTS = {
    "transposed": lambda x: x.transpose(0, 3),
    "strided": lambda x: x[:, ::2, 1:],
    "stride 0": lambda x: x[:1, :, :1].expand(3, 4, 7, 6),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "0-d": lambda x: x[1, 1, 1, 1],
    "empty": lambda x: x[:0],
    "float64": lambda x: x.double(),
    "complex": lambda x: torch.complex(x, 2 * x),
    "conjugate": lambda x: torch.complex(x, 2 * x).conj(),
    "negated": lambda x: torch.complex(x, 2 * x).conj().imag,
    "sparse": lambda x: x.relu().to_sparse(),
    "uncoalesced": lambda x: torch.sparse_coo_tensor([[0, 0, 1]], x[:, 0, 0], (4, 6), check_invariants=True),
}


@pytest.mark.parametrize("function", [ops.unscale, ops.unscale_])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout, function):
    grad = LAYOUTS[layout](torch.randn(3, 4, 5, 6))
    before = grad.to_dense().clone()
    (result, nothing, count), found_inf, norm = function([grad, None, torch.tensor([8])], 4.0)
    assert torch.equal(result.to_dense(), before / 4) and (nothing, count, found_inf) == (None, 8, False)
    assert torch.equal(grad.to_dense(), before / 4 if function is ops.unscale_ else before)
    assert_close(norm, torch.linalg.vector_norm(before / 4))


def test_memory_outside_a_view_is_neither_read_nor_written(backend):
    whole = torch.tensor([8.0, torch.nan] * 20)
    assert not ops.unscale_([whole[::2]], 4.0)[1]
    assert_same_bits(whole, torch.tensor([2.0, torch.nan] * 20))


def test_layouts_may_differ_between_arguments(backend):
    grad, add_to, out = torch.randn(4, 5), torch.randn(5, 4).T, torch.empty(4, 10)[:, ::2]
    ops.unscale_([grad], 2.0, add_to=[add_to], out=[out])
    assert_same_bits(out, grad / 2 + add_to)


def test_shared_memory_is_unscaled_once(backend):
    whole = torch.full((200_000,), 8.0)
    ops.unscale_([whole, whole, whole[5:]], 2.0)
    assert (whole == 4).all()


def test_overflow_is_judged_on_the_result(kernel_or_pallas):
    assert ops.unscale_([torch.tensor([3e38])], 0.5)[1]
    assert not ops.unscale_([torch.tensor([3e38, 3e38])], 1.0)[1]
    assert ops.unscale_([torch.tensor([complex(1, np.inf)])], 1.0)[1]


def test_autograd_sees_the_write(backend):
    x, w = torch.ones(2), torch.ones(2, requires_grad=True)
    loss = (x * w).sum()
    ops.unscale_([x], 2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_is_differentiable():
    x = torch.ones(2, requires_grad=True)
    ops.unscale(x, 4.0)[0].sum().backward()
    assert x.grad.tolist() == [0.25, 0.25]


@pytest.mark.slow
def test_torchs_threads_keep_their_float_mode():
    """In a new process, where this call is what starts them."""
    code = """
import numpy, torch, fpmix_torch
torch.set_num_threads(3)
fpmix_torch.ops.unscale_([torch.from_numpy(numpy.ones(300_000, "float32"))], 2.0)
print((torch.full((300_000,), 1e-38) / 4 > 0).all().item())"""
    assert python(code).split()[-1] == "True"


def test_compiles_whole(backend):
    def step(grads, other, state):
        results, found_inf, norm = ops.unscale(grads, state.loss_scale, add_to=other, add_scale=3.0)
        ops.unscale_(other, state.loss_scale)
        return results, norm, ops.update_scale(state, found_inf, ScaleRule(growth_interval=1))

    state = ops.update_scale(ScalerState(1000.0, 0, 1, False, 0.0, 0, 0), False, ScaleRule())
    grads, first = [torch.randn(99).half()], torch.randn(99)
    second = first.clone()
    results, norm, new = torch.compile(step, fullgraph=True)(grads, [first], state)
    expected, expected_norm, _ = step(grads, [second], state)
    assert_same_bits((results, first), (expected, second))
    assert_close(norm, expected_norm)
    assert new.loss_scale == 2000


def test_vmap(backend):
    results, found_inf, _ = torch.vmap(ops.unscale)(torch.tensor([[2.0, 4], [np.inf, 1]]), torch.tensor([2.0, 4]))
    assert results.tolist() == [[1, 2], [np.inf, 0.25]] and found_inf.tolist() == [False, True]
    state = ScalerState(8.0, 0, 1, False, 0.0, 0, 0)
    assert torch.vmap(lambda bad: ops.update_scale(state, bad, ScaleRule()).loss_scale)(found_inf).tolist() == [8, 4]


def test_operators_follow_torchs_rules():
    grads, scale = [torch.randn(3, 4).T, torch.randn(2).half()], torch.tensor(2.0)
    torch.library.opcheck(torch.ops.fpmix.unscale, (grads, scale, [], scale))
    torch.library.opcheck(torch.ops.fpmix.unscale_, (grads[:1], [], scale, [], scale))


@pytest.mark.slow
def test_survives_fork():
    code = """
import os, signal, torch
from fpmix_torch import ops
torch.set_num_threads(2)
grads = [torch.full((1 << 20,), 8.0)]
ops.unscale_(grads, 2.0)
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(int(ops.unscale_(grads, 2.0)[2].item() != 2048))
print(os.waitpid(child, 0)[1])"""
    assert python(code).split()[-1] == "0"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.unscale_([x, x.half()], 2.0), TypeError, "float32 tensors as out="),
        (lambda x: ops.unscale_([x, 3], 2.0), TypeError, r"grads\[1\]"),
        (lambda x: ops.unscale_([x], 0.0), ValueError, "scale must lie"),
        (lambda x: ops.unscale_([x], x), ValueError, "scale must be a scalar"),
        (lambda x: ops.unscale_([x], 2.0, out=[x[:1]]), ValueError, r"out\[0\]"),
        (lambda x: ops.unscale_([x], 2.0, add_to=[x, x]), ValueError, "structure of grads"),
        (lambda x: ops.unscale_([x], 2.0, out=[x[:1].expand(2)]), ValueError, "contiguous"),
        (lambda x: ops.unscale_([x], 2.0, backend="fast"), ValueError, "Choose from"),
        (lambda x: ops.unscale([x.to("meta")], 2.0, backend="native"), RuntimeError, "no native kernels for meta"),
    ],
)
def test_bad_input_changes_nothing(call, error, message):
    x = torch.ones(2)
    with pytest.raises(error, match=message):
        call(x)
    assert x.tolist() == [1, 1]
