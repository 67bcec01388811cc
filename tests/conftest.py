import os

import pytest

from fpmix_kernels import library

# Sharding tests need two devices. Without a mesh that makes "portable" JAX's default back end, so
# a test of the kernels names its own, or takes the `backend` fixture.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("JAX_PLATFORMS", "cpu")


@pytest.fixture(params=["native", "portable"])
def backend(request, monkeypatch):
    """Each back end's name, also made the default."""
    monkeypatch.setenv("FPMIX_BACKEND", request.param)
    return request.param


@pytest.fixture(params=[*library.supported_isas(), "portable"])
def kernel(request):
    """A back end's name: the native one on each instruction set, then the portable one."""
    if request.param == "portable":
        yield "portable"
        return
    before = library.isa()
    library.load().fpmix_select_isa(request.param.encode())
    yield "native"
    library.load().fpmix_select_isa(before.encode())
