"""One table of products, through `explain`, `wrap` and `audit` of both frameworks."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fpmix
import fpmix_torch
from fpmix import Policy
from fpmix_core.policy.decision import Description, Form, decide
from fpmix_core.policy.weights import Origin
from support import normal, relative_error, to_torch

FP8, BF16, AS_WRITTEN = "fp8:tensorwise", "bf16", None
X, ROWS = normal(0, 8, 8), np.array([3, 1, 4, 1, 5, 2, 6, 0])


class Case(NamedTuple):
    precisions: list[str | None]
    """Of its products under the policy "fp8". Under "bf16", those in FP8 are in bf16."""
    has_weight: bool
    """Whether its last product is listed under the parameter's path."""
    function: Callable
    """Of the framework's namespace, the data `x` and the parameter `w`."""
    in_torch: Callable | None = None
    """Of `x` and `w`, where torch spells it differently."""
    shape: tuple[int, ...] = (8, 8)
    """The parameter's."""


def elementwise(function, in_torch=None):
    return Case([AS_WRITTEN], False, function, in_torch)


def layer(function, in_torch=None, shape=(8, 8)):
    return Case([FP8], True, function, in_torch, shape)


def without_autocast(function):
    def call(*args):
        with torch.autocast("cpu", enabled=False):
            return function(*args)

    return call


def exactly(a, b):
    return jnp.matmul(a, b, precision="highest")


CASES = {
    # Outer products, as rotary angles are written.
    "column @ row": elementwise(lambda xp, x, w: x[:, :1] @ x[:1]),
    "batched, as in Llama": elementwise(lambda xp, x, w: x[:2, :, None] @ x[2:4, None, :]),
    "outer by bmm": elementwise(lambda xp, x, w: x[..., None] @ x[:, None], lambda x, w: x[..., None].bmm(x[:, None])),
    "outer by addmm": elementwise(lambda xp, x, w: x + x[:, :1] @ x[:1], lambda x, w: x.addmm(x[:, :1], x[:1])),
    "outer by linear": elementwise(lambda xp, x, w: x[:, :1] @ x[:, 1:2].T, lambda x, w: F.linear(x[:, :1], x[:, 1:2])),
    "outer by addr": elementwise(lambda xp, x, w: x + x[:, :1] @ x[:1], lambda x, w: x.addr(x[:, 0], x[0])),
    "outer by einsum": elementwise(lambda xp, x, w: xp.einsum("i,j->ij", x[0], x[1])),
    "einsum over one term": elementwise(lambda xp, x, w: xp.einsum("ik,kj->ij", x[:, :1], x[:1])),
    "einsum that sums one factor": elementwise(lambda xp, x, w: xp.einsum("ik,j->ij", x, x[0])),
    "einsum that broadcasts its sum": elementwise(lambda xp, x, w: xp.einsum("ik,kj->ij", x, x[:1])),
    "outer by tensordot": elementwise(lambda xp, x, w: xp.tensordot(x[0], x[1], 0)),
    "outer by inner": elementwise(lambda xp, x, w: xp.inner(x[:, :1], x[:, 1:2])),
    "learned frequencies, by einsum": Case([AS_WRITTEN], True, lambda xp, x, w: xp.einsum("i,j", x[0], w), shape=(8,)),
    "learned frequencies, by @": Case([AS_WRITTEN], True, lambda xp, x, w: x[:, :1] @ (6 * w[None]), shape=(8,)),
    # Products with a weight.
    "linear": layer(lambda xp, x, w: x @ w.T, F.linear),
    "weight on the left": layer(lambda xp, x, w: w @ x),
    "one input feature": layer(lambda xp, x, w: x[:, :1] @ w, shape=(1, 8)),
    "one input feature, scaled": layer(lambda xp, x, w: x[:, :1] @ (2 * w.T), shape=(8, 1)),
    "one input feature, by einsum": layer(lambda xp, x, w: xp.einsum("ik,kj->ij", x[:, :1], w), shape=(1, 8)),
    "one input feature, stacked": layer(lambda xp, x, w: x[:2, :, None] @ w, shape=(2, 1, 8)),
    "mv": layer(lambda xp, x, w: w @ x[0], lambda x, w: w.mv(x[0])),
    "addmv": layer(lambda xp, x, w: x[1] + w @ x[0], lambda x, w: x[1].addmv(w, x[0])),
    "dot": layer(lambda xp, x, w: xp.dot(x[0], w[0])),
    "vdot": layer(lambda xp, x, w: xp.vdot(x[0], w[0])),
    "vecdot": layer(lambda xp, x, w: xp.linalg.vecdot(x, w[0])),
    "multi_dot": layer(lambda xp, x, w: xp.linalg.multi_dot([x, w])),
    "tensordot to a scalar": layer(lambda xp, x, w: xp.tensordot(x[0], w[0], 1)),
    "transposed by einsum": layer(lambda xp, x, w: x @ xp.einsum("ij->ji", w)),
    "masked": layer(lambda xp, x, w: x @ xp.multiply(w, x > -1)),
    "rows that are looked up": layer(lambda xp, x, w: x @ w[ROWS], lambda x, w: x @ F.embedding(to_torch(ROWS), w)),
    "convolution": Case(
        [BF16],
        True,
        lambda xp, x, w: jax.lax.conv(x[None], w, (1,), "VALID"),
        lambda x, w: F.conv1d(x[None], w),
        shape=(4, 8, 2),
    ),
    # Weights that are built by a product.
    "low rank": Case([BF16, FP8], True, lambda xp, x, w: x @ (w @ w.T)),
    "a power": Case([BF16, FP8], True, lambda xp, x, w: x @ xp.linalg.matrix_power(w, 2)),
    "rank one": Case([AS_WRITTEN, FP8], True, lambda xp, x, w: x @ xp.einsum("i,j->ij", w[0], w[1])),
    "built exactly": Case(
        [AS_WRITTEN, FP8],
        True,
        lambda xp, x, w: x @ exactly(w, w),
        lambda x, w: x @ without_autocast(torch.matmul)(w, w),
    ),
    # Products with none.
    "scores": Case([BF16], False, lambda xp, x, w: x @ x.T),
    "scores by mv": Case([BF16], False, lambda xp, x, w: x @ x[0], lambda x, w: x.mv(x[0])),
    # What the model says of precision.
    "opted out": Case([AS_WRITTEN], True, lambda xp, x, w: exactly(x, w), without_autocast(torch.matmul)),
    "written in 16 bits": layer(
        lambda xp, x, w: (x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)).astype(jnp.float32),
        lambda x, w: (x.bfloat16() @ w.bfloat16()).float(),
    ),
}


class InJax:
    """Cases as one model. Each has a parameter and a scope under its own name."""

    def __init__(self, cases):
        self.cases = cases
        self.params = {name: jnp.asarray(normal(1, *case.shape)) for name, case in cases.items()}

    @jax.named_scope("model")
    def model(self, params, x):
        return [jax.named_scope(name)(case.function)(jnp, x, params[name]) for name, case in self.cases.items()]

    def explain(self, policy):
        return fpmix.explain(self.model, policy, self.params, jnp.asarray(X))

    def run(self, policy=None):
        return jax.jit(fpmix.wrap(self.model, policy) if policy else self.model)(self.params, X)

    def audit(self, policy):
        # With no gradient to follow, the step compiles in half the time.
        def loss(params, x):
            return jax.lax.stop_gradient(sum(y.sum() for y in self.model(params, x)))

        return fpmix.audit(loss, self.params, X, target=policy)


class Applying(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, self.w = case, nn.Parameter(to_torch(normal(1, *case.shape)))

    def forward(self, x):
        return self.case.in_torch(x, self.w) if self.case.in_torch else self.case.function(torch, x, self.w)


class InTorch(nn.ModuleDict):
    def __init__(self, cases):
        super().__init__({name: Applying(case) for name, case in cases.items()})
        self.cases = cases

    def forward(self, x):
        return [module(x) for module in self.values()]

    def explain(self, policy):
        return fpmix_torch.explain(self, policy, to_torch(X))

    def run(self, policy=None):
        # Each on its own: one case's weights must not make the policy look closer at another's.
        modules = [Applying(case) for case in self.cases.values()]
        return [(fpmix_torch.wrap(module, policy) if policy else module)(to_torch(X)) for module in modules]

    def audit(self, policy):
        return fpmix_torch.audit(self, lambda model: sum(y.sum() for y in model(to_torch(X))), policy)


def expected(case, policy):
    return [BF16 if precision and policy == "bf16" else precision for precision in case.precisions]


@pytest.mark.parametrize("Model", [InJax, InTorch])
@pytest.mark.parametrize("name", CASES)
def test_explain(name, Model):
    case = CASES[name]
    for policy in ("bf16", "fp8"):
        found = Model({name: case}).explain(policy)
        assert [AS_WRITTEN] * len(found.untouched) + [row.precision for row in found.rows] == expected(case, policy)
        assert ([*found.untouched, *found.rows][-1].path is not None) == case.has_weight


def precision_of(result, exact):
    """Told by the error alone."""
    error = relative_error(result, exact)
    return AS_WRITTEN if error < 1e-6 else BF16 if error < 0.01 else FP8 if error < 0.2 else "wrong"


@pytest.mark.parametrize("Model", [InJax, InTorch])
@pytest.mark.parametrize("policy", ["bf16", "fp8"])
def test_wrap(policy, Model):
    model = Model(CASES)
    found = dict(zip(CASES, map(precision_of, model.run(policy), model.run()), strict=True))
    wanted = {name: expected(case, policy)[-1] for name, case in CASES.items()}
    if policy == "bf16":
        wanted["written in 16 bits"] = AS_WRITTEN
    assert found == wanted


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["bf16", "fp8"])
def test_torch_compile_decides_as_eager_code_does(policy):
    rows = to_torch(ROWS)
    cases = CASES | {"rows that are looked up": layer(None, lambda x, w: x @ F.embedding(rows, w))}
    model, x = fpmix_torch.wrap(InTorch(cases), policy), to_torch(X)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")(x)
    assert [name for name, a, b in zip(cases, compiled, model(x), strict=True) if not torch.equal(a, b)] == []


@pytest.mark.parametrize("Model", [InJax, InTorch])
@pytest.mark.parametrize("policy", ["bf16", "fp8"])
def test_audit(policy, Model):
    found = {name: set() for name in CASES}
    for row in Model(CASES).audit(policy).rows:
        found[(row.path or row.module).removesuffix(".w")].add(row.precision)
    assert found == {name: set(expected(case, policy)) - {AS_WRITTEN} for name, case in CASES.items()}


@pytest.mark.parametrize("policy", ["fp16", "bf16", "fp8", Policy("fp32", activations="bf16")], ids=str)
def test_rotary_angles_of_distant_positions(policy):
    """bfloat16 cannot tell position 4,000 from 4,001, and float16 hardly can."""
    frequencies, positions = np.float32(0.7) ** np.arange(8, dtype=np.float32), np.arange(4e3, 4032, dtype=np.float32)

    def angles(xp, x, w):
        return xp.cos(xp.asarray(frequencies)[None, :, None] @ xp.asarray(positions)[None, None, :])

    for Model in (InJax, InTorch):
        result = Model({"angles": elementwise(angles)}).run(policy)
        assert relative_error(result, np.cos(np.outer(frequencies, positions))) < 1e-4


def test_a_product_of_integers_is_left_and_warns():
    for Model in (InJax, InTorch):
        model = Model({"counts": elementwise(lambda xp, x, w: (counts := xp.asarray(x, dtype=xp.int32)) @ counts)})
        assert [row.reason for row in model.explain("fp8").untouched] == ["it computes in int32"]
        with pytest.warns(UserWarning, match="it computes in int32"):
            assert relative_error(model.run("fp8"), np.int32(X) @ np.int32(X)) == 0


def test_an_einsum_of_three_that_sums_nothing():
    for Model in (InJax, InTorch):
        model = Model({"grid": elementwise(lambda xp, x, w: xp.einsum("i,j,k->ijk", x[0], x[1], w[0]))})
        assert not model.explain("fp8").rows
        assert relative_error(model.run("fp8"), model.run()) < 1e-6


def test_torchs_audit_judges_what_only_torch_has_as_explain_lists_it():
    offsets = torch.tensor([3, 3, 8], dtype=torch.int32)
    model = InTorch(
        {
            "experts": layer(None, lambda x, w: F.grouped_mm(x, w.mT, offs=offsets), shape=(3, 8, 8)),
            "three": layer(None, lambda x, w: torch.einsum("ik,kj,ij->i", x, w, x)),
            "inner": layer(None, torch.matmul),
        }
    )
    fpmix_torch.wrap(model["inner"], "fp16")
    found = model.explain("fp8")
    assert [(row.path, row.precision) for row in found.rows] == [("experts.w", FP8), ("w", "fp16")]
    assert [row.reason.endswith("computes in bfloat16") for row in found.untouched] == [True]
    # No rule reaches into the inner wrap, so there is no advice to give on it.
    assert [(row.path, row.precision) for row in model.audit("fp8").rows] == [("experts.w", FP8), ("three.w", BF16)]


def test_a_decision_can_be_cached():
    def product():
        return Description(Form.CONTRACTION, (None, Origin(("head/kernel",), 64, True)), dtypes=("float32",) * 2)

    policy = Policy("fp8", rules={"head/*": "fp16"})
    cache = {(policy, product()): decide(policy, product())}
    assert cache[Policy("fp8", rules={"head/*": "fp16"}), product()] == (
        "fp16",
        1,
        "head/kernel",
        "head/*",
        None,
        False,
    )
