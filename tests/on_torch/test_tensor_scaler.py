import pytest
import torch

from fpmix_torch import TensorScaler


def test_a_whole_step(backend):
    scaler, x = TensorScaler(init_scale=4, growth_interval=1), torch.ones(2)
    scaler.to_("cpu")
    grads = scaler.scale([x, x.half()])
    assert [g.tolist() for g in grads] == [[4, 4]] * 2 and x[0] == 1
    assert scaler.unscale(grads) is False and grads[1].tolist() == [1, 1]
    scaler.update()
    assert scaler.scale([x, x], inplace=True)[0] is x and x[0] == 8


def test_an_overflow_is_remembered_until_update():
    scaler = TensorScaler(init_scale=4)
    assert scaler.unscale([torch.tensor(torch.inf)]) and not scaler.unscale([torch.ones(1)]) and scaler.found_inf
    scaler.update()
    resumed = TensorScaler()
    resumed.load_state_dict(scaler.state_dict())
    assert not scaler.found_inf and resumed.scale(torch.ones(())) == 2


def test_disabled():
    scaler, x = TensorScaler(enabled=False), torch.tensor([2.0, torch.inf])
    assert scaler.scale(x) is x and not scaler.unscale(x) and x[0] == 2


def test_a_bad_tensor_changes_none():
    x = torch.ones(1)
    with pytest.raises(TypeError, match="floating-point"):
        TensorScaler().scale([x, torch.tensor(1)], inplace=True)
    assert x == 1
