import copy
import io

import pytest
import torch
from torch import nn

import fpmix_torch
from fpmix_torch import Policy
from support import assert_close, assert_same_bits, normal, relative_error, to_torch

X, Y = to_torch(normal(0, 16, 4)), to_torch(normal(1, 16, 2))
HALF_WEIGHTS = Policy("fp16", param="fp16")


def build(policy, **rule):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    parts = model, torch.optim.AdamW(model.parameters(), 1e-2), nn.MSELoss()
    return parts if policy is None else fpmix_torch.configure(*parts, policy=policy, **rule)


def train(model, optimizer, criterion, steps, x=X):
    for _ in range(steps):
        optimizer.zero_grad()
        getattr(optimizer, "backward", torch.Tensor.backward)(criterion(model(x), Y))
        optimizer.step()


@pytest.mark.parametrize("policy", ["fp16", "bf16", HALF_WEIGHTS, "bfloat16", "half"])
def test_follows_float32(backend, policy):
    plain, mixed = build(None), build(policy, init_scale=256)
    train(*plain, 10), train(*mixed, 10)
    assert isinstance(mixed[1], torch.optim.Optimizer)
    assert 0 < relative_error(mixed[0].state_dict(), plain[0].state_dict()) < 0.02


def test_without_fp16_the_scale_is_one():
    plain, mixed = build(None), build("fp32")
    train(*plain, 3), train(*mixed, 3)
    assert_same_bits(mixed[0].state_dict(), plain[0].state_dict())
    assert mixed[1].scale_loss(torch.ones(())) == 1


def test_masters_keep_small_updates():
    model = nn.Linear(1, 1, bias=False).half()
    nn.init.ones_(model.weight)
    _, optimizer, _ = fpmix_torch.configure(model, torch.optim.SGD(model.parameters(), 1e-4), init_scale=8)
    for _ in range(100):
        optimizer.backward(model(torch.ones(1)).sum())
        optimizer.step()
        model.zero_grad()
    assert_same_bits(model.weight, torch.tensor([[0.99]]).half())


@pytest.mark.parametrize("policy", ["fp16", HALF_WEIGHTS])
def test_a_skip_keeps_every_bit(policy):
    model, optimizer, _ = parts = build(policy, init_scale=256)

    def snapshot():
        saved = optimizer.state_dict()
        return copy.deepcopy((model.state_dict(), saved["state"], saved["masters"]))

    train(*parts, 2)
    before = snapshot()
    train(*parts, 1, X * 1e9)
    assert_same_bits(snapshot(), before)
    assert optimizer.step_was_skipped and optimizer.state_dict()["scaler"]["scale"] == 128


@pytest.mark.parametrize("policy", ["fp16", HALF_WEIGHTS])
def test_resuming_equals_never_stopping(policy):
    first, second = build(policy, init_scale=256, growth_interval=4), build(policy)
    train(*first, 3)
    torch.save([part.state_dict() for part in first[:2]], file := io.BytesIO())
    for part, saved in zip(second, torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=False):
        part.load_state_dict(saved)
    third = copy.deepcopy(first)
    for parts in (first, second, third):
        train(*parts, 3)
        assert_same_bits(parts[0].state_dict(), first[0].state_dict())
        assert parts[1].state_dict()["scaler"] == first[1].state_dict()["scaler"]


@pytest.mark.parametrize("policy", ["fp16", HALF_WEIGHTS])
def test_clipping_and_accumulation(policy):
    (plain, _, _), (model, optimizer, criterion) = build(None), build(policy, init_scale=256)
    for _ in range(2):
        criterion(plain(X), Y).backward()
        optimizer.backward(criterion(model(X), Y))
    optimizer.unscale_grad()
    assert_close(optimizer.clip_grad_by_norm(0.5), nn.utils.clip_grad_norm_(plain.parameters(), 0.5), rtol=2e-3)
    optimizer.clip_grad_by_value(0.05), nn.utils.clip_grad_value_(plain.parameters(), 0.05)
    assert relative_error(*([p.grad for p in m.parameters()] for m in (model, plain))) < 5e-3


def test_clipping_by_value_does_not_hide_an_overflow():
    model, optimizer, _ = build("fp16")
    optimizer.backward(model[2].bias.sum() * torch.inf)
    optimizer.clip_grad_by_value(1.0)
    optimizer.step()
    assert optimizer.step_was_skipped


def test_schedulers_closures_and_new_groups():
    model, optimizer, criterion = build(HALF_WEIGHTS, init_scale=8)
    extra = nn.Parameter(torch.ones(1).half())
    optimizer.add_param_group({"params": [extra], "lr": 0.5, "weight_decay": 0})
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

    def closure():
        optimizer.zero_grad()
        optimizer.backward(loss := criterion(model(X), Y) + extra.sum())
        return loss

    for _ in range(2):
        assert optimizer.step(closure) > 0
        scheduler.step()
    assert extra == 0.25


def test_misuse_is_named_and_changes_nothing():
    model, optimizer, _ = build(None)
    for arguments, message in [
        ({"policy": HALF_WEIGHTS, "init_scale": 0}, "init_scale"),
        ({"policy": Policy("fp16", param="fp16", rules={"9.*": "fp32"})}, "matches no parameter"),
    ]:
        with pytest.raises(ValueError, match=message):
            fpmix_torch.configure(model, optimizer, **arguments)
    assert optimizer.param_groups[0]["params"][0] is model[0].weight and "forward" not in vars(model)
    assert fpmix_torch.configure(model) == (model, None, None)
    model, optimizer, _ = fpmix_torch.configure(model, optimizer)
    model(X).sum().backward()
    with pytest.raises(RuntimeError, match=r"optimizer.backward\(loss\)"):
        optimizer.step()


def test_gradients_with_another_scale_are_refused():
    (model, optimizer, _), (head, head_optimizer, _) = build("fp16"), build("bf16")
    optimizer.backward(head(model(X).repeat(1, 2)).sum())
    with pytest.raises(RuntimeError, match="one GradScaler"):
        head_optimizer.step()
    optimizer.zero_grad()
    model(X).sum().backward()
    with pytest.raises(RuntimeError, match="this optimizer's scale"):
        optimizer.step()


def test_the_criterion_gets_float32():
    for given in (nn.MSELoss(), nn.functional.mse_loss):
        _, _, criterion = fpmix_torch.configure(nn.Identity(), criterion=given)
        assert criterion(torch.full((1,), 400.0).half(), target=torch.zeros(1).half()) == 160_000


def test_hooks_on_steps_saves_and_loads_run_once():
    (model, optimizer, criterion), events = build("fp16"), []
    for name in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            getattr(optimizer, f"register_{name}_{when}_hook")(lambda *_, event=f"{when} {name}": events.append(event))
    train(model, optimizer, criterion, 1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert events == [
        f"{when} {name}" for name in ("step", "state_dict", "load_state_dict") for when in ("pre", "post")
    ]
