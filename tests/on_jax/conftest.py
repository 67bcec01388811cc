import jax
import pytest


@pytest.fixture
def mesh():
    return jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))


@pytest.fixture(autouse=True)
def _forget_traces(request):
    """A trace that jit has cached would keep the back end of an earlier test."""
    if {"backend", "kernel"} & set(request.fixturenames):
        jax.clear_caches()
