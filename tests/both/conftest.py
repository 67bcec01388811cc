"""Lets one test drive either framework with NumPy arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import fpmix
import fpmix_torch
from support import to_torch


class Jax:
    ops, array, vmap = fpmix.ops, staticmethod(jnp.asarray), staticmethod(jax.vmap)
    compile, dtype = staticmethod(jax.jit), staticmethod(jnp.dtype)

    @staticmethod
    def with_gradients(function, *arrays):
        """The result and each argument's gradient. The last array is the result's gradient."""
        result, back = jax.vjp(function, *map(jnp.asarray, arrays[:-1]))
        return result, *back(jnp.asarray(arrays[-1]))


class Torch:
    ops, array, vmap = fpmix_torch.ops, staticmethod(to_torch), staticmethod(torch.vmap)

    @staticmethod
    def compile(function):
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True)

    @staticmethod
    def dtype(dtype):
        return getattr(torch, np.dtype(dtype).name)

    @staticmethod
    def with_gradients(function, *arrays):
        inputs = [to_torch(x).requires_grad_() for x in arrays[:-1]]
        result = function(*inputs)
        return result, *torch.autograd.grad(result, inputs, to_torch(arrays[-1]))


@pytest.fixture(params=[Jax, Torch])
def fw(request):
    return request.param


@pytest.fixture
def frameworks():
    return Jax, Torch
