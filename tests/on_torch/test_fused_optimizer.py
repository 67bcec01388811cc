"""An optimizer that is not Adam, written here on the fused base, gets all that the base promises."""

import copy

import pytest
import torch
from torch import nn

import fpmix_torch
from fpmix_torch._optim import conversion
from fpmix_torch._optim.fused import FusedOptimizer
from support import assert_close, assert_same_bits, normal, to_torch

X = to_torch(normal(0, 4, 8))


class MomentumStorage:
    def check_shards(self, weight, level):
        pass

    def initial(self, weight, level):
        return {"momentum_buffer": torch.zeros_like(weight)}

    def is_ready(self, state, weight, level):
        return state["momentum_buffer"].device == weight.device

    def check_convertible(self, state, weight, number):
        if state["momentum_buffer"].shape != weight.shape:
            raise ValueError(f"the state of parameter {number} has another shape.")

    def check(self, state, weight, level, number):
        self.check_convertible(state, weight, number)

    def placed(self, state, weight):
        return {"momentum_buffer": state["momentum_buffer"].to(weight.device, copy=True)}

    def converted(self, state, weight, level):
        return self.placed(state, weight)


class Momentum(FusedOptimizer, torch.optim.SGD):
    _storage = MomentumStorage()

    def __init__(self, params, lr, momentum, max_norm=None):
        super().__init__(params, {"lr": lr, "momentum": momentum}, "O0", max_norm, 0)

    @classmethod
    def _check_settings(cls, group, level):
        if group.get("nesterov"):
            raise ValueError("nesterov is not supported.")

    @classmethod
    def _check_same_algorithm(cls, saved, own):
        if "momentum" not in saved:
            raise ValueError("the saved optimizer is not an SGD.")

    def _update(self, pending, check, seed):
        for group, weight, _ in pending:
            old = self.state[weight]["momentum_buffer"]
            new = old * group["momentum"] + weight.grad / check.scale * check.factor
            weight.copy_(torch.where(check.found_inf, weight, weight - group["lr"] * new))
            old.copy_(torch.where(check.found_inf, old, new))


def net():
    torch.manual_seed(0)
    return nn.Linear(8, 8)


def train(model, optimizer, factors, scaler=None, max_norm=None):
    scaler = scaler or fpmix_torch.GradScaler()
    for factor in factors:
        optimizer.zero_grad()
        scaler.scale(model(X).square().sum() * factor).backward()
        if max_norm:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        scaler.step(optimizer)
        scaler.update()
    return list(model.parameters())


def test_the_scaler_leaves_unscaling_and_clipping_to_it_and_skips_it():
    model, twin, factors = net(), net(), [1, 2, torch.inf]
    optimizer = Momentum(model.parameters(), 0.1, 0.9, max_norm=1.0)
    train(model, optimizer, factors[:2])
    assert model.weight.grad.abs().max() > 1000 and not optimizer.step_was_skipped
    train(model, optimizer, factors[2:])
    assert optimizer.step_was_skipped
    stock = torch.optim.SGD(twin.parameters(), 0.1, 0.9)
    expected = train(twin, stock, factors, torch.amp.GradScaler(X.device.type), max_norm=1.0)
    assert_close(list(model.parameters()), expected, atol=1e-6)


def test_initialize_turns_the_stock_one_into_it(monkeypatch):
    monkeypatch.setattr(conversion, "_REPLACEMENTS", dict(conversion._REPLACEMENTS))
    conversion.replaces(torch.optim.SGD)(Momentum)
    model, twin = net(), net()
    optimizer, stock = (torch.optim.SGD(each.parameters(), 0.01, 0.9) for each in (model, twin))
    train(model, optimizer, [1])
    fpmix_torch.initialize(model, optimizer, "O0", policy="fp32")
    assert type(optimizer) is Momentum
    assert_close(train(model, optimizer, [1, 1]), train(twin, stock, [1, 1, 1]), atol=1e-6)
    with pytest.raises(ValueError, match="nesterov"):
        fpmix_torch.initialize(twin, torch.optim.SGD(twin.parameters(), 0.1, 0.9, nesterov=True))


def test_it_resumes_from_a_checkpoint_and_refuses_adams(tmp_path):
    model, twin = net(), net()
    optimizer, resumed = Momentum(model.parameters(), 0.01, 0.9), Momentum(twin.parameters(), 1.0, 0.0)
    train(model, optimizer, [1])
    fpmix_torch.save(tmp_path, model=model, optimizer=optimizer)
    fpmix_torch.load(tmp_path, model=twin, optimizer=resumed)
    assert_same_bits(train(twin, resumed, [1]), train(model, optimizer, [1]))
    assert fpmix_torch.memory_report(model, optimizer).bytes_per_parameter == 12
    with pytest.raises(ValueError, match="not an SGD"):
        resumed.load_state_dict(fpmix_torch.AdamW(copy.deepcopy(twin).parameters()).state_dict())
