import copy
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fpmix_torch import Policy, explain, wrap
from probes import ProductTypes
from support import assert_close, assert_same_bits, normal, relative_error, to_torch

X = to_torch(normal(0, 2, 5, 8))
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def layer():
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)


def output_and_grads(model, call=None):
    model.zero_grad()
    output = (model if call is None else call)(X.clone().requires_grad_())
    output.sin().sum().backward()
    return output, [p.grad for p in model.parameters()]


@pytest.mark.parametrize(("policy", "dtype"), [("fp16", F16), ("bf16", BF16)])
def test_half_precision_is_autocast(policy, dtype):
    plain, model = layer(), layer()
    assert wrap(model, policy) is model and list(model.state_dict()) == list(plain.state_dict())
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    expected = output_and_grads(plain, lambda x: torch.autocast("cpu", dtype)(plain)(x).float())
    assert_same_bits(output_and_grads(model), expected)


@pytest.mark.parametrize("copied", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("position", "name"), list(enumerate(["self_attn.in_proj_weight", "*/out_proj/*", "linear1.*", "linear2.weight"]))
)
def test_rules_reach_every_weight(position, name, training, copied):
    model = copied(wrap(layer(), Policy("fp16", rules={name: "bf16"}))).train(training)
    with ProductTypes() as types, torch.set_grad_enabled(training):
        model(X)
    assert types.seen == [BF16 if i == position else F16 for i in range(4)]


def test_a_deep_copy_uses_its_own_weights():
    model = wrap(nn.Linear(8, 2), "fp16")
    twin = copy.deepcopy(model)
    nn.init.zeros_(twin.weight), nn.init.zeros_(twin.bias)
    assert model(X).all() and not twin(X).any()


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Parameter(torch.randn(8, 8) / 3) for _ in range(3))
        self.tied = self.a
        self.conv = nn.Conv1d(5, 5, 3, padding=1)

    def forward(self, x):
        x = torch.einsum("bti,io->bto", self.conv(x @ self.a.T), self.b * 2)
        x = torch.addmm(self.c[0], x.flatten(0, 1), self.c)
        return x @ x.T


def test_precision_is_chosen_by_parameter():
    policy = Policy("fp16", activations="fp32", output="bf16", rules={"tied": "fp32", "b": "bf16"})
    model = Functional()
    assert [row[1:] for row in explain(model, policy, X).rows] == [
        ("a", (8, 8), "fp32", "tied"),
        ("conv.weight", (5, 5, 3), "fp16", None),
        ("b", (8, 8), "bf16", "b"),
        ("c", (8, 8), "fp16", None),
        (None, (8, 10), "fp32", None),
    ]
    expected = model(X)
    with ProductTypes() as types:
        output = wrap(model, policy)(X)
    assert types.seen == [F32, F16, BF16, F16, F32] and output.dtype == BF16
    assert relative_error(output, expected) < 0.02


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_gives_the_same_gradients(reentrant):
    class Model(nn.Module):
        def __init__(self, run):
            super().__init__()
            self.layer, self.run = layer(), run

        def forward(self, x):
            return self.run(self.layer, x)

    policy = Policy("fp16", rules={"*linear1*": "fp32", "*in_proj*": "bf16"})
    runs = (lambda f, x: checkpoint(f, x, use_reentrant=reentrant)), (lambda f, x: f(x))
    assert_same_bits(*(output_and_grads(wrap(Model(run), policy)) for run in runs))


def test_compiles_whole():
    model = wrap(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), Policy("bf16", rules={"2.*": "fp32"}))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same_bits(output_and_grads(model, compiled), output_and_grads(model))


class After(nn.Linear):
    def forward(self, x):
        return self.after(super().forward(x))


@pytest.mark.parametrize(
    "after",
    [
        lambda h: (h := 400 * h.float()) * h.square().mean(-1, keepdim=True).rsqrt(),
        lambda h: F.softmax(h * 0 + torch.full(h.shape, -1e9), -1),
        lambda h: torch.log(h.float() * 0 + 1e-8),
    ],
)
def test_float32_in_the_model_is_respected(after):
    model = After(8, 8)
    model.after = after
    expected = model(X)
    assert relative_error(wrap(model, "fp16")(X), expected) < 1e-3


def test_the_model_may_turn_autocast_off():
    model = After(8, 8)
    model.after = torch.autocast("cpu", enabled=False)(lambda h: h.float() @ model.weight)
    assert "turns autocast off" in str(explain(model, "fp16", X))
    with ProductTypes() as types:
        wrap(model, "fp16")(X)
    assert types.seen == [F16, F32]


def test_a_product_that_cannot_be_narrowed_warns_once():
    model = wrap(nn.Linear(8, 2).double(), "fp16")
    with pytest.warns(UserWarning, match="float64"):
        model(X.double())
    model(X.double())


def test_state_advances_and_explain_leaves_it_alone():
    plain = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(5), nn.Dropout(0.5))
    model, random_state = copy.deepcopy(plain), torch.get_rng_state()
    explain(model, Policy("fp16", param="fp16"), X)
    assert_same_bits((model.state_dict(), torch.get_rng_state()), (plain.state_dict(), random_state))
    assert "forward" not in vars(model)
    wrap(model, Policy("fp16", param="fp16"))(X), plain(X)
    assert model[0].weight.dtype == F16
    assert_close(dict(model.named_buffers()), dict(plain.named_buffers()), atol=1e-3)
    model.half()(X), plain(X)
    assert_close(dict(model.named_buffers()), dict(plain.named_buffers()), atol=2e-3)


def test_an_inner_wrap_wins_and_a_second_wrap_replaces():
    model = wrap(nn.Sequential(nn.Linear(8, 8), wrap(nn.Linear(8, 8), "fp32"), nn.Linear(8, 8)), "bf16")
    with ProductTypes() as types:
        wrap(model, "fp16")(X)
    assert types.seen == [F16, F32, F16]


def test_bad_input():
    with pytest.raises(ValueError, match=r"Closest: 'linear1.weight'"):
        wrap(layer(), Policy("fp16", rules={"linear1.wieght": "fp32"}))
    with pytest.raises(TypeError, match="instance of"):
        wrap(nn.Linear, "fp16")


def test_a_layer_taken_from_a_wrapped_model_follows_its_new_one():
    base = wrap(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), "fp16")
    assert base[0](X).dtype == F32
    with ProductTypes() as types:
        wrap(nn.Sequential(base[0], nn.Linear(8, 2)), "bf16")(X)
    assert types.seen == [BF16, BF16]


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("policy", [Policy("fp16", rules={"0.weight": "fp32"}), "fp8"])
def test_a_checkpointed_function_keeps_the_policy(policy, reentrant):
    class Model(nn.Sequential):
        def forward(self, x):
            y = self.run(lambda x: self.run(self[1], x @ self[0].weight).sin() @ self[0].weight, x)
            with torch.autocast("cpu", enabled=False):
                return self.run(self[1], y.float())

    results = []
    for run in ((lambda f, x: checkpoint(f, x, use_reentrant=reentrant)), (lambda f, x: f(x))):
        torch.manual_seed(0)
        model = Model(nn.Linear(8, 8, bias=False), nn.Linear(8, 8))
        model.run = run
        results.append(output_and_grads(wrap(model, policy)))
    assert_same_bits(*results)


def test_half_weights_in_products_that_autocast_skips():
    model = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)).eval()
    expected = model(X)
    assert [row.precision for row in explain(model, "fp16", X).rows] == ["fp16"] * 3
    assert relative_error(wrap(model, Policy("fp16", param="fp16"))(X), expected) < 2e-3


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda h: h.float().addmm_(X[0], X[0].T @ X[0] + torch.eye(8)), "float32, the type of the tensor"),
        (torch.autocast("cpu", BF16)(lambda h: h @ h.T), "bfloat16, which autocast leaves"),
    ],
    ids=["in place", "under the model's own autocast"],
)
def test_a_product_that_autocast_does_not_deliver_warns(after, message):
    model = After(8, 8)
    model.after = after
    with pytest.warns(UserWarning, match=message):
        wrap(model, "fp16")(X[0])


class Rotary(nn.Linear):
    """Its activations arrive from autocast in 16 bits, beside float32 frequencies."""

    def angles(self, h):
        return (h[:, :1] @ torch.linspace(100, 200, 8)[None]).cos() * h

    def forward(self, x):
        return self.run(self.angles, super().forward(x).flatten(0, 1))


@pytest.mark.parametrize("how", ["reentrant", "not reentrant", "compiled"])
def test_a_position_table_stays_float32_when_it_is_run_another_way(how):
    model = wrap(Rotary(8, 8), "bf16")
    model.run = lambda function, h: function(h)
    with ProductTypes() as types:
        model(X)
    assert types.seen == [BF16, F32]
    expected = output_and_grads(model)
    if how == "compiled":
        call = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    else:
        call, model.run = model, lambda function, h: checkpoint(function, h, use_reentrant=how == "reentrant")
    assert_same_bits(output_and_grads(model, call), expected)


def test_a_sum_whose_length_depends_on_data_compiles():
    model = After(8, 8)
    model.after = lambda h: (rows := h[h[:, 0] > 0]).T @ rows
    wrap(model, "bf16")
    assert_same_bits(torch.compile(model, fullgraph=True, backend="eager")(X[0]), model(X[0]))


@pytest.mark.parametrize("kind", ["weight norm", "functional call", "lazy"])
def test_a_layer_with_one_input_is_autocast_however_it_gets_its_weight(kind):
    model, x = nn.LazyLinear(8) if kind == "lazy" else nn.Linear(1, 8), X[..., :1]
    if kind == "weight norm":
        nn.utils.parametrizations.weight_norm(model)
    tensors = {"weight": torch.ones(8, 1)} if kind == "functional call" else {}
    with ProductTypes() as types:
        torch.func.functional_call(wrap(model, "bf16"), tensors, x)
    assert types.seen == [BF16]


def test_export_works_and_data_parallel_is_refused():
    model = wrap(nn.Sequential(nn.Linear(8, 8)), "bf16")
    assert_same_bits(torch.export.export(model, (X,)).module()(X), model(X))
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        model._replicate_for_data_parallel()
