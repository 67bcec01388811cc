"""What a wrapped model asks of the host: its native calls, the casts that it shares, and what it holds on to."""

import collections
import copy
import gc
import inspect
import pickle
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fp8_reference as reference
import fpmix_torch
from fpmix_torch import Policy, Recipe, cast_weights_once, ops, wrap
from fpmix_torch._backends import operators
from fpmix_torch._policy import mode, products, slow_bf16, stock_layers
from support import assert_same_bits, normal, relative_error, to_torch

X = to_torch(normal(0, 3, 5, 32))


class Operators(TorchDispatchMode):
    """Counts them by name. Under it, a layer's work goes through torch's operators one by one."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **(kwargs or {}))


@pytest.fixture
def native_calls(monkeypatch):
    calls, run = [], operators.run
    monkeypatch.setenv("FPMIX_BACKEND", "native")
    monkeypatch.setattr(
        operators, "run", lambda kernel, *args, **kwargs: (calls.append(kernel), run(kernel, *args, **kwargs))
    )
    return calls


class Projections(nn.Module):
    """`between` gets the input after q's product."""

    def __init__(self, between=lambda x: None):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v = (nn.Linear(32, 16) for _ in range(3))
        self.between = between

    def forward(self, x):
        x = x * 1
        q = self.q(x).view(3, 5, 2, 8).transpose(1, 2)
        self.between(x)
        return torch.stack([q.flatten(), F.linear(x, self.k.weight).flatten(), (x @ self.v.weight.T).flatten()])


def step(model, x=X):
    x = x.clone().requires_grad_()
    y = model(x)
    return y, torch.autograd.grad(y.float().sin().sum(), [x, *model.parameters()], materialize_grads=True)


@pytest.mark.parametrize("recipe", [*reference.RECIPES, Recipe("rowwise", fp8_weight_grad=False)], ids=str)
def test_one_call_gives_the_bits_of_the_operators(native_or_emulated, recipe):
    generator = torch.Generator().manual_seed(0)
    for shape, n in (((3, 47, 150), 133), ((40,), 1), ((0, 7), 5), ((2, 0), 3)):
        x, w = torch.randn(shape, generator=generator).bfloat16(), torch.randn(shape[-1], n, generator=generator)
        for weight in (w, w.T.contiguous().T, w.repeat(1, 2)[:, ::2]):
            operands = x.requires_grad_(), weight.detach().requires_grad_()

            def both_passes(operands=operands):
                y = ops.dot(*operands, recipe)
                return y, torch.autograd.grad(y, operands, y.cos())

            direct = both_passes()
            with Operators() as seen:
                assert_same_bits(both_passes(), direct)
            assert seen.counts["matmul_nt"] >= 2


def test_a_layer_crosses_once_in_each_pass(native_calls):
    step(wrap(Projections(), "fp8"))
    assert native_calls == ["run_program"] * 6


def test_each_kind_of_product_is_decided_once(monkeypatch):
    model, decided, decide = wrap(Projections(), Policy("fp8", rules={"k.*": "bf16"})), [], products.decide
    monkeypatch.setattr(products, "decide", lambda *args: (decided.append(args), decide(*args))[1])
    first = step(model)
    assert_same_bits(step(model), first)
    assert len(decided) == 3


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_products_with_one_input_share_its_cast_but_not_across_calls(context):
    model = wrap(Projections(), "fp8")
    with context(), Operators() as seen:
        model(X), model(X)
    assert seen.counts["quantize"] == 2 * (1 + 3)


def test_backward_keeps_a_shared_cast_once():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        wrap(Projections(), "fp8")(X)
    assert len({x.data_ptr() for x in saved if x.shape == (32, 15)}) == 1


CHANGES = {
    "in place": lambda x: x.mul_(3),
    "operator": lambda x: x.__imul__(3),
    "data": lambda x: x.data.mul_(3),
    "assigned data": lambda x: setattr(x, "data", x.detach() * 3),
    "item": lambda x: x.data.__setitem__(0, 7),
    "out": lambda x: torch.mul(x.data, 3, out=x.data),
    "inplace": lambda x: F.relu(x.data, inplace=True),
    "numpy": lambda x: x.detach().numpy().__imul__(3),
    "torch.ops": lambda x: torch.ops.aten.mul_(x.data, 3),
    "foreach": lambda x: torch._foreach_mul_([x.data], 3),
}


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
def test_an_input_that_changes_is_cast_again(change, context):
    model, changed = wrap(Projections(CHANGES[change]), "fp8"), X.clone()
    CHANGES[change](changed)
    with context():
        assert_same_bits(model(X)[1:], wrap(Projections(), "fp8")(changed)[1:])


def test_a_weight_that_has_grown_is_still_known_when_it_is_masked():
    class Masked(nn.Linear):
        def forward(self, x):
            return x @ (self.weight * x.new_ones(self.weight.shape)).T

    model, grown = wrap(Masked(32, 2), "fp8"), wrap(Masked(32, 9), "fp8")
    model(X)
    model.weight.data = grown.weight.data
    assert_same_bits(model(X), grown(X))


def test_a_selective_checkpoint_may_keep_the_casts():
    class Model(Projections):
        def forward(self, x):
            return self.run(lambda x: self.q(x) * self.k(x) + self.v(x), x)

    def contexts():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)

    model = wrap(Model(), "fp8")
    model.run = lambda function, x: function(x)
    expected = step(model)
    model.run = lambda function, x: checkpoint(function, x, use_reentrant=False, context_fn=contexts)
    assert_same_bits(step(model), expected)


def test_a_hook_that_gives_back_other_codes_is_refused():
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().float(), lambda x: x):
        y = wrap(nn.Linear(32, 4), "fp8")(X)
    with pytest.raises(TypeError, match="Make it with quantize"):
        y.sum().backward()


def test_batched_gradients_and_results_changed_in_place():
    layer, x, dy = (
        wrap(nn.Linear(32, 4, bias=False), Policy("fp8", output="bf16")),
        X.clone().requires_grad_(),
        X[..., :4],
    )
    y = layer(x).mul_(2)
    (batched,) = torch.vmap(lambda dy: torch.autograd.grad(y, x, dy, retain_graph=True))(
        torch.stack([dy, -dy]).bfloat16()
    )
    assert_same_bits(batched[1], torch.autograd.grad(layer(x), x, -2 * dy.bfloat16()))


@pytest.mark.parametrize("policy", ["bf16", "fp8"])
def test_no_weight_is_kept_from_call_to_call(policy):
    model = wrap(nn.Linear(32, 4, bias=False), policy)
    before = model(X)
    model.weight.data.mul_(2)
    assert_same_bits(model(X), 2 * before)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "policy", ["bf16", "fp8:blockwise", Policy("fp32", rules={"*": "fp16"})], ids=["bf16", "fp8", "rule"]
)
def test_weights_are_cast_once_inside_the_context(policy, context):
    model = wrap(Projections(), policy)
    run = step if context is torch.enable_grad else lambda model, x: model(x)
    with context():
        expected = [run(model, X * i) for i in (1, 2)]
        with cast_weights_once(model):
            assert_same_bits(run(model, X), expected[0])
            # What the context cannot see shows that it does not look at the weights again.
            for layer in (model.q, model.k, model.v):
                layer.weight.data.zero_()
            assert_same_bits(run(model, X * 2), expected[1])
        assert not model(X)[1:].any()


@pytest.mark.parametrize("policy", ["bf16", "fp8"])
@pytest.mark.parametrize("change", ["fused", "ours", "load", "vector"])
def test_a_step_inside_the_context_renews_the_casts(policy, change):
    model = wrap(Projections(), policy)
    optimizer = (torch.optim.AdamW if change == "fused" else fpmix_torch.AdamW)(model.parameters(), 0.1, fused=True)
    with cast_weights_once(model):
        with torch.inference_mode():
            before = model(X)
        model(X).sum().backward()
        if change == "load":
            model.load_state_dict({name: x * 2 for name, x in model.state_dict().items()})
        elif change == "vector":
            nn.utils.vector_to_parameters(2 * nn.utils.parameters_to_vector(model.parameters()), model.parameters())
        else:
            optimizer.step()
        inside = step(model)
    assert_same_bits(inside, step(model))
    assert not torch.equal(inside[0], before)


def test_the_context_frees_its_casts_and_says_if_it_did_nothing():
    model, saved = wrap(nn.Linear(32, 4), "fp8"), []
    with cast_weights_once(model), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(weakref.ref(x)), id):
        model(X.clone().requires_grad_())
        assert any(reference() is not None for reference in saved)
    assert all(reference() is None for reference in saved)
    with pytest.warns(UserWarning, match="had no effect"), cast_weights_once(plain := nn.Linear(32, 4)):
        plain(X)
    with pytest.raises(TypeError, match="instance of"), cast_weights_once(model.parameters()):
        pass


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("copied", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("policy", ["bf16", Policy("fp8", rules={"0.*": "fp16"})], ids=["bf16", "fp8"])
def test_deleting_a_model_frees_its_weights(no_collector, policy, copied):
    model = copied(wrap(wrap(nn.Sequential(nn.Linear(32, 8), nn.Linear(8, 8)), "fp16"), policy))
    model(X).sum().backward()
    weights = [weakref.ref(p) for p in model.parameters()]
    del model
    assert all(weight() is None for weight in weights)


def test_forward_outlives_its_model_as_a_method_does(no_collector):
    model = wrap(nn.Sequential(nn.Linear(32, 8), nn.Dropout()), "fp8").eval()
    forward, weight, expected = model.forward, weakref.ref(model[0].weight), model(X).detach()
    assert_same_bits(pickle.loads(pickle.dumps(forward))(X), expected)
    del model
    assert_same_bits(forward(X), expected)
    del forward
    assert weight() is None


def test_forward_may_be_bound_to_its_module_again_as_accelerate_does():
    model = wrap(nn.Linear(32, 8), "fp16")
    expected, function = model(X), model.forward.__func__
    model.forward = types.MethodType(lambda self, input: function(self, input) + 1, model)
    assert_same_bits(model(X), expected + 1)
    expected = wrap(copy.deepcopy(plain := nn.Linear(32, 8)), Policy("bf16", output="bf16"))(X) + 1
    model.load_state_dict(plain.state_dict())
    assert relative_error(wrap(model, "bf16")(X), expected) < 3e-3
    assert list(inspect.signature(model.forward).parameters) == ["input"]


def tiny_llama(**sizes):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, **sizes}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes))


@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize("policy", ["bf16", "fp8", Policy("fp16", param="fp16", rules={"*k_proj*": "fp8"})], ids=str)
def test_stock_layers_skip_the_mode_and_change_no_bit(monkeypatch, policy, tokens):
    def run():
        model, seen, handle = wrap(tiny_llama(), policy), [], mode.PolicyMode.__torch_function__
        with monkeypatch.context() as patch:
            patch.setattr(mode.PolicyMode, "__torch_function__", lambda *args: (seen.append(args[1]), handle(*args))[1])
            logits = model(torch.arange(tokens)[None]).logits
        return (logits, torch.autograd.grad(logits.sin().sum(), list(model.parameters()))), seen

    quick, few = run()
    monkeypatch.setattr(stock_layers, "shortcut_for", lambda cls: None)
    general, many = run()
    assert_same_bits(quick, general)
    assert (few.count(F.linear), many.count(F.linear)) == (0, 15)
    assert many.count(torch.rsqrt) == 5 and (tokens == 1 or few.count(torch.rsqrt) <= 1)


def test_a_layer_that_is_not_stock_keeps_the_mode(monkeypatch):
    def forward(self, hidden_states):
        return self.weight @ hidden_states

    assert (
        stock_layers.shortcut_for(
            type("OddRMSNorm", (nn.Module,), {"forward": forward, "__module__": "transformers.models.odd"})
        )
        is None
    )
    model = wrap(nn.Sequential(nn.Linear(32, 8, bias=False)), "fp8")
    expected = model(X)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: -(x @ self.weight.T))
    assert_same_bits(model(X), -expected)


def test_another_mode_still_sees_a_stock_layer():
    class Seeing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen, model = [], wrap(nn.Sequential(nn.Linear(32, 8)), "bf16")
    with Seeing():
        model(X)
    assert F.linear in seen


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 48)

    def forward(self, x):
        mask = torch.ones(160, 160, dtype=torch.bool).tril()
        return self.head(F.scaled_dot_product_attention(x, x, x, mask)) + (x @ x.mT).softmax(-1)[..., :48]


@pytest.mark.parametrize("how", ["plain", "checkpoint", "torch.func"])
def test_bf16_beside_fp8_is_multiplied_as_float32_where_it_would_crawl(monkeypatch, how):
    plain, x, saved = Attention(), to_torch(normal(0, 2, 1, 160, 64)) / 4, []
    monkeypatch.setattr(slow_bf16, "is_this_cpu", lambda: True)
    model = wrap(copy.deepcopy(plain), Policy("fp8", rules={"head.*": "bf16"}))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.dtype), id):
        model(x.clone().requires_grad_())
    assert torch.float32 not in saved
    y, (dx, *_) = expected = step(wrap(plain, "bf16"), x)
    if how == "torch.func":
        assert relative_error(torch.func.grad(lambda x: model(x).sin().sum())(x), dx) < 0.02
        return
    if how == "checkpoint":
        inner = model
        model = nn.Sequential(inner)
        model.forward = lambda x: checkpoint(inner, x, use_reentrant=False)
    types_seen = set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "mm" in func.__name__ or "attention" in func.__name__:
                types_seen.add(args[0].dtype)
            return func(*args, **(kwargs or {}))

    with Products():
        actual = step(model, x)
    assert types_seen == {torch.float32} and actual[0].dtype == y.dtype
    assert relative_error(actual, expected) < 0.02


def test_a_plain_list_is_read_in_one_call(monkeypatch, native_calls):
    grads = [
        torch.full((3, 2), 4.0),
        torch.full((), 8.0).bfloat16(),
        torch.ones(0),
        torch._neg_view(torch.full((2,), 2.0)),
    ]
    monkeypatch.setattr(torch.Tensor, "numel", None)
    _, found_inf, norm = ops.unscale_(grads, 2.0)
    assert [grad.flatten().tolist() for grad in grads] == [[2] * 6, [4], [], [-1, -1]]
    assert (bool(found_inf), round(float(norm) ** 2), native_calls) == (False, 42, ["unscale"])
    assert grads[0]._version == 1
