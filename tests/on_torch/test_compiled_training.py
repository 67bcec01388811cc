"""Training under `torch.compile`, whose tracer differs from one supported version of torch to the next."""

import copy
from typing import NamedTuple

import pytest
import torch
from torch import nn

import fpmix_torch
from fpmix.config import Recipe, ScalerState, ScaleRule
from fpmix_torch import ops
from support import assert_close, assert_same_bits


@pytest.mark.parametrize("recipe", ["fp8", Recipe("rowwise", fp8_weight_grad=False)], ids=str)
def test_a_compiled_product_has_both_gradients(backend, recipe):
    x, w = torch.full((3, 20), 2.0, requires_grad=True), torch.full((20, 7), 0.5, requires_grad=True)
    torch.compile(ops.dot, fullgraph=True, backend="aot_eager")(x, w, recipe).sum().backward()
    assert x.grad.unique().tolist() == [3.5] and w.grad.unique().tolist() == [6]


def test_a_compiled_function_returns_every_field_of_the_scalers_state(backend):
    state = ScalerState(*map(torch.tensor, (8.0, 5, 1, False, 3.0, 2, 0)))
    new = torch.compile(ops.update_scale, fullgraph=True, backend="eager")(state, torch.tensor(True), ScaleRule())
    assert type(new) is ScalerState and [x.item() for x in new] == [4, 0, 0, True, 3, 3, 1]


class Losses(NamedTuple):
    first: torch.Tensor
    second: torch.Tensor


def test_a_compiled_function_scales_a_named_tuple():
    scale = torch.compile(fpmix_torch.GradScaler(init_scale=4.0).scale, fullgraph=True, backend="eager")
    scaled = scale(Losses(torch.tensor(1.0), torch.tensor(2.0)))
    assert (scaled.first, scaled.second) == (4, 8)


def trained(model, optimizer, compile_model=lambda model: model, compile_step=lambda step: step):
    """The losses and the scaler's metrics over some steps, of which the third overflows."""
    scaler, forward = fpmix_torch.GradScaler(growth_interval=4), compile_model(model)
    x = torch.randn(24, 64, generator=torch.Generator().manual_seed(1))

    @compile_step
    def step(x):
        optimizer.zero_grad()
        loss = (forward(x).float() - x[:, :8]).square().mean()
        scaler.scale(loss).backward()
        scaler.clip_grad_norm_(optimizer, 1.0)
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    history = [(step(x / 0 if number == 2 else x).item(), scaler.metrics()) for number in range(12)]
    return torch.tensor([loss for loss, _ in history]), [metrics for _, metrics in history]


def two_alike(policy, **options):
    model = fpmix_torch.wrap(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)), policy)
    return [(each, fpmix_torch.AdamW(each.parameters(), 1e-2, **options)) for each in (model, copy.deepcopy(model))]


@pytest.mark.parametrize(("policy", "compiler"), [("fp8", "inductor"), ("fp8:blockwise", "aot_eager")])
@pytest.mark.slow_with("inductor")
def test_an_fp8_model_that_is_compiled_whole_trains_as_it_does_eagerly(policy, compiler):
    eager, compiled = two_alike(policy, opt_level="O3")
    losses, metrics = trained(*compiled, lambda model: torch.compile(model, fullgraph=True, backend=compiler))
    assert losses[-1] < losses[0] / 4
    assert (metrics[-1]["skipped_steps"], metrics[-1]["loss_scale"]) == (1, 2.0**17)
    # Inductor rounds less often between operations.
    torch.testing.assert_close(losses, trained(*eager)[0], rtol=0, atol=0.03 * (compiler == "inductor"), equal_nan=True)


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")  # Dynamo itself reads it.
@pytest.mark.slow
def test_a_compiled_step_keeps_the_scalers_state():
    eager, compiled = two_alike("fp8")
    actual = trained(*compiled, compile_step=torch.compile(backend="aot_eager"))
    assert_close(actual, trained(*eager), rtol=0)
    assert_same_bits(list(compiled[0].parameters()), list(eager[0].parameters()))
