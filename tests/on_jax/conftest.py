import jax
import pytest


@pytest.fixture
def mesh():
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    return jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))


@pytest.fixture(autouse=True)
def _forget_traces(request):
    """A trace that jit has cached would keep the back end of an earlier test."""
    if {"backend", "kernel", "kernel_or_pallas"} & set(request.fixturenames):
        jax.clear_caches()
