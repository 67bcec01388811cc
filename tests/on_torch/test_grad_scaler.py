import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import fpmix_torch
from fpmix_torch import GradScaler
from support import assert_close, assert_same_bits, relative_error


def one_weight(value=1.0, optimizer=torch.optim.SGD, **options):
    w = nn.Parameter(torch.tensor([value]))
    return w, optimizer([w], lr=1.0, **options)


def step(scaler, optimizer, loss):
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()


def plain(scaler, model, optimizers, x):
    scaler.scale(model(x).square().mean()).backward()


def accumulation(scaler, model, optimizers, x):
    for part in x.chunk(2):
        plain(scaler, model, optimizers, part)


def clipping(scaler, model, optimizers, x):
    plain(scaler, model, optimizers, x)
    scaler.unscale_(optimizers[0])
    nn.utils.clip_grad_norm_(model[0].parameters(), 0.1)


def penalty(scaler, model, optimizers, x):
    loss = model(x).square().mean()
    grads = torch.autograd.grad(scaler.scale(loss), list(model.parameters()), create_graph=True)
    scaler.scale(loss + sum((g / scaler.get_scale()).square().sum() for g in grads)).backward()


def two_losses(scaler, model, optimizers, x):
    torch.autograd.backward(scaler.scale([model(x).mean(), model[0](x[:2]).mean()]))


@pytest.mark.parametrize("recipe", [plain, accumulation, clipping, penalty, two_losses])
def test_is_a_drop_in(backend, recipe):
    def train(scaler_type):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
        optimizers = [torch.optim.AdamW(model[0].parameters()), torch.optim.SGD(model[2].parameters(), 0.1, 0.9)]
        scaler, scales = scaler_type("cpu", 1024.0, 3.0, 0.4, 2), []
        for i in range(12):
            x = torch.randn(6, 4)
            x[5, 0] = torch.inf if i in (2, 3, 9) else 0
            model.zero_grad()
            recipe(scaler, model, optimizers, x)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return scales, model.state_dict(), [o.state_dict()["state"] for o in optimizers]

    ours, theirs = train(GradScaler), train(torch.amp.GradScaler)
    assert len(set(ours[0])) > 4
    assert_same_bits(ours, theirs)


def test_has_torchs_whole_interface():
    scaler = GradScaler()
    assert isinstance(scaler, torch.amp.GradScaler) and scaler.is_enabled()
    for name, method in inspect.getmembers(torch.amp.GradScaler, inspect.isfunction):
        if not name.startswith("_"):
            assert list(inspect.signature(getattr(GradScaler, name)).parameters) == [
                *inspect.signature(method).parameters
            ]
    scaler.set_growth_factor(4.0), scaler.set_backoff_factor(0.25), scaler.set_growth_interval(1)
    assert (scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()) == (4, 0.25, 1)
    w, optimizer = one_weight()
    step(scaler, optimizer, w.sum())
    assert scaler.get_scale() == 2**18
    scaler.update(torch.tensor(32.0))
    assert scaler.get_scale() == 32


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": True}])
def test_a_skip_keeps_every_bit_and_never_calls_step(backend, options):
    w, optimizer = one_weight(optimizer=torch.optim.AdamW, **options)
    scaler, calls = GradScaler(), []
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    step(scaler, optimizer, w.sum())
    assert not scaler.step_was_skipped
    before = copy.deepcopy((w, optimizer.state_dict()["state"]))
    step(scaler, optimizer, w.sum() * torch.nan)
    assert_same_bits((w, optimizer.state_dict()["state"]), before)
    assert scaler.step_was_skipped and len(calls) == 1 and not hasattr(optimizer, "found_inf")


def test_off_the_cpu_a_fused_optimizer_gets_found_inf_and_gives_it_back():
    class Fused(torch.optim.SGD):
        _step_supports_amp_scaling = True

        def step(self):
            raise KeyError(self.found_inf.dtype, self.found_inf.shape, self.grad_scale)

    # Any read of a meta tensor's value raises, so this also shows that nothing syncs.
    w = nn.Parameter(torch.ones(2, device="meta"))
    optimizer, scaler = Fused([w]), GradScaler()
    optimizer.state[w]["step"] = 1
    scaler.scale(w.sum()).backward()
    with pytest.raises(KeyError) as caught:
        scaler.step(optimizer)
    assert caught.value.args == (torch.float32, (), None)
    assert not hasattr(optimizer, "found_inf") and not hasattr(optimizer, "grad_scale")


@pytest.mark.parametrize(
    "rule", [{"init_scale": 1e38}, {"init_scale": 2.0**120, "max_scale": torch.inf, "growth_interval": 1}]
)
def test_a_huge_scale_stays_usable(backend, rule):
    (w, optimizer), scaler = one_weight(0.0), GradScaler(**rule)
    for _ in range(12):
        step(scaler, optimizer, w.sum() / 4)
    assert (w.item(), scaler.get_scale()) == (-3, 2.0**126)
    step(scaler, optimizer, w.sum() * torch.inf)
    assert scaler.get_scale() == 2.0**125


def test_recovers_from_200_bad_steps_and_warns_once():
    model, x = nn.Linear(8, 8), torch.randn(4, 8)
    (expected,) = torch.autograd.grad(model(x).square().mean(), model.weight)
    before, optimizer, scaler = model.weight.clone(), torch.optim.Adam(model.parameters()), GradScaler()
    fpmix_torch.wrap(model, "fp16")
    with pytest.warns(UserWarning, match="100 steps in a row.*loss.*min_scale") as caught:
        for _ in range(200):
            step(scaler, optimizer, model(x).sum() * torch.nan)
    assert len(caught) == 1 and torch.equal(model.weight, before)
    step(scaler, optimizer, model(x).square().mean())
    assert 0 < relative_error(model.weight.grad, expected) < 0.01


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_half_loss_is_scaled_in_float32(shape):
    assert_same_bits(GradScaler().scale(torch.full(shape, 3.0).half()), torch.full(shape, 3.0 * 2**16))


def test_sparse_and_complex_gradients(backend):
    table, z = nn.Embedding.from_pretrained(torch.zeros(3, 1), False, sparse=True), nn.Parameter(torch.tensor(0j))
    optimizer, scaler = torch.optim.SGD([table.weight, z], 1.0), GradScaler(init_scale=4)
    step(scaler, optimizer, table(torch.tensor([1, 1, 2])).sum() + z.real + 2 * z.imag)
    step(scaler, optimizer, table(torch.tensor([1, 1])).sum() * 8e37)
    step(scaler, optimizer, z.imag * torch.inf)
    assert table.weight.flatten().tolist() == [0, -2, -1] and z == -1 - 2j and scaler.get_scale() == 1


def test_a_shared_parameter_is_unscaled_once(backend):
    w, first = one_weight()
    with pytest.warns(UserWarning, match="duplicate"):
        second = torch.optim.SGD([w, w], lr=0.0)
    scaler = GradScaler()
    scaler.scale(3 * w.sum()).backward()
    scaler.step(second), scaler.step(first)
    assert (w.grad, w) == (3, -2)


def test_a_shared_parameter_with_a_new_gradient_is_unscaled_again():
    w, first = one_weight()
    scaler = GradScaler()
    for optimizer in (first, torch.optim.SGD([w], lr=1.0)):
        optimizer.zero_grad(set_to_none=False)
        scaler.scale(3 * w.sum()).backward()
        scaler.step(optimizer)
    assert w == -5


def test_no_gradients_is_a_step_that_does_nothing():
    (w, optimizer), scaler = one_weight(), GradScaler(growth_interval=1)
    scaler.step(optimizer)
    scaler.update()
    assert (w, scaler.get_scale(), scaler.step_was_skipped) == (1, 2**16, False)


def test_closures_never_step_on_scaled_gradients():
    (w, optimizer), scaler = one_weight(), GradScaler()
    scaler.scale(w.sum()).backward()
    for call in (lambda: scaler.step(optimizer, w.sum), lambda: scaler.step(optimizer, closure=w.sum)):
        with pytest.raises(RuntimeError, match="closure"):
            call()
    assert w == 1
    scaler.step(optimizer, None)
    assert w == 0


@pytest.mark.parametrize("unscale_first", [False, True])
def test_clipping_twice(backend, unscale_first):
    w, scaler = nn.Parameter(torch.zeros(2)), GradScaler()
    optimizer = torch.optim.SGD([w], 1.0)
    scaler.scale(w @ torch.tensor([3.0, 4.0])).backward()
    if unscale_first:
        scaler.unscale_(optimizer)
    assert_close([scaler.clip_grad_norm_(optimizer, limit) for limit in (2.0, 1.0, 9.0)], [5, 2, 1])
    scaler.step(optimizer)
    assert_close(w, torch.tensor([-0.6, -0.8]))


def test_disabled():
    (w, optimizer), scaler = one_weight(), GradScaler(enabled=False)
    scaler.scale(4 * w.sum()).backward()
    scaler.unscale_(optimizer)
    assert scaler.clip_grad_norm_(optimizer, 2.0) == 4
    scaler.step(optimizer), scaler.update()
    assert_close(w, -1)
    assert (scaler.get_scale(), scaler.state_dict(), scaler.step_was_skipped) == (1, {}, False)


def test_pickles_and_exchanges_state_with_torch():
    (w, optimizer), scaler = one_weight(), GradScaler(init_scale=8, growth_interval=2, hysteresis=3)
    step(scaler, optimizer, w.sum())
    theirs, back = torch.amp.GradScaler("cpu"), GradScaler()
    theirs.load_state_dict(scaler.state_dict())
    back.load_state_dict(theirs.state_dict())
    assert pickle.loads(pickle.dumps(scaler)).state_dict() == scaler.state_dict()
    for resumed in (theirs, back, copy.deepcopy(scaler)):
        step(resumed, optimizer, w.sum())
        assert resumed.get_scale() == 16


def test_misuse_is_named():
    (w, optimizer), scaler = one_weight(), GradScaler()
    w.sum().backward()
    with pytest.raises(RuntimeError, match="not scaled"):
        scaler.step(optimizer)
    with pytest.raises(RuntimeError, match=r"Call step\(optimizer\) first"):
        scaler.update()
    scaler.scale(w.sum()).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    with pytest.raises(RuntimeError, match=r"Call update\(\)"):
        scaler.step(optimizer)
    with pytest.raises(ValueError, match="new_scale"):
        scaler.update(0.0)


def test_fp16_parameters_are_refused_before_any_change():
    w, half = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1).half())
    scaler = GradScaler(init_scale=8)
    scaler.scale((w + half).sum()).backward()
    with pytest.raises(ValueError, match="configure"):
        scaler.step(torch.optim.SGD([w, half]))
    assert (w, w.grad) == (1, 8)
