"""A name that was once public is kept for good, whatever the reference lists today."""

import importlib
import sys

import pytest

from support import run

IN_BOTH = """
    ScaleRule ScalerState Policy Recipe Plan wrap explain initialize memory_report audit plan shard save load export
    collectives.all_reduce collectives.reduce_scatter collectives.all_gather
    ops.unscale ops.update_scale ops.QTensor ops.quantize ops.dequantize ops.matmul_nt ops.dot
"""
IN_JAX = """
    dynamic_scale static_scale value_and_grad scale_loss apply_gradients scaler_state scaler_to_dict scaler_from_dict
    metrics with_policy dot_general adamw adam adam_from_optax collectives.reduce_gradients
    linen.TrainState linen.Dense nnx.Optimizer nnx.Linear
    config.Policy config.Recipe config.ScaleRule config.ScalerState config.Plan
"""
IN_TORCH = """
    GradScaler TensorScaler configure Linear AdamW Adam clip_grad_norm_ collectives.ddp_hook ops.unscale_
    accelerate.use_scaler lightning.ScaledPrecision
"""
# As docs/reference.md listed them at commit 8d42a6d. Add to these, and take nothing away.
RELEASED = {"fpmix": (IN_BOTH + IN_JAX).split(), "fpmix_torch": (IN_BOTH + IN_TORCH).split()}
IMPORTED_BY_NAME = ("accelerate.", "lightning.")


@pytest.mark.parametrize("package", RELEASED)
def test_each_released_name_imports_from_its_module(package):
    for path in RELEASED[package]:
        module, _, name = f"{package}.{path}".rpartition(".")
        assert callable(getattr(importlib.import_module(module), name))
        assert name in importlib.import_module(module).__all__


@pytest.mark.parametrize("package", RELEASED)
@pytest.mark.slow
def test_each_is_reached_from_the_package_alone(package):
    """In a new process, where no other test has imported a submodule."""
    paths = [path for path in RELEASED[package] if not path.startswith(IMPORTED_BY_NAME)]
    script = f"import operator, {package}; print(len(operator.attrgetter(*{paths})({package})))"
    assert run(sys.executable, "-c", script).stdout == f"{len(paths)}\n"
