import jax
import pytest


@pytest.fixture
def mesh():
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    return jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
