"""`explain`: what a policy does to a module."""

from typing import Any

import torch
from torch import nn

from fpmix_core.policy.explanation import Explanation
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.recipe import Recipe
from fpmix_torch._backends import native
from fpmix_torch._policy.wrap import check, installed


def explain(model: nn.Module, policy: Policy | Recipe | str, /, *inputs: Any, **kwargs: Any) -> Explanation:
    """Lists every product with its weight's path, shape, precision and rule, and what is left alone.

    It runs `model(*inputs, **kwargs)` once. The model, its buffers and the random generators are
    left as they were. The result prints as a table.
    """
    policy = check(model, policy)
    tensors = {name: buffer.clone() for name, buffer in model.named_buffers()}
    tensors |= policy.cast_to_param(dict(model.named_parameters()))
    devices = {x.device for x in tensors.values() if x.is_cuda}
    with installed(model, policy) as wrapping, torch.no_grad(), torch.random.fork_rng(devices):
        wrapping.rows = []
        torch.func.functional_call(model, tensors, inputs, kwargs)
    device = next(iter(devices), torch.device("cpu"))
    return Explanation.of(wrapping.rows, lambda work: native.choose(None, device, work))
