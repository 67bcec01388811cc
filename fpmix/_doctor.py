"""`python -m fpmix doctor`: versions, back ends and a self-test."""

import importlib.metadata
import importlib.util
import platform
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fpmix_kernels import backend, library
from fpmix_kernels.scale_rule import ScaleRule, initial_state


class _Framework(NamedTuple):
    ops: Any
    array: Callable[[np.ndarray], Any]
    to_numpy: Callable[[Any], np.ndarray]
    device: str
    choice: backend.Choice


def doctor() -> bool:
    """Prints the report. Returns whether every check passed."""
    _line("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in ("fpmix", "jax", "jaxlib", "flax", "optax", "torch"):
        try:
            _line(package, importlib.metadata.version(package))
        except importlib.metadata.PackageNotFoundError:
            _line(package, "not installed")
    try:
        with warnings.catch_warnings():
            # The report says it instead.
            warnings.filterwarnings("ignore", "fpmix is using its slower portable")
            _line("instruction set", _instruction_set())
            return all([_check(name, framework) for name, framework in _frameworks()])
    except (ValueError, RuntimeError) as error:
        _line("FAILED", str(error))
        return False


def _line(label: str, text: str) -> None:
    print(f"{label:<18}{text}")


def _instruction_set() -> str:
    try:
        return f"{library.isa()} (this processor has: {', '.join(library.supported_isas())})"
    except library.LibraryUnavailable as error:
        return f"none: {error}"


def _frameworks() -> Iterator[tuple[str, _Framework]]:
    import jax

    from fpmix import ops
    from fpmix._ops import native

    yield "JAX", _Framework(ops, jax.numpy.asarray, np.asarray, jax.default_backend(), native.choose(None))
    if importlib.util.find_spec("torch"):
        # By name: fpmix itself does not depend on the torch front end.
        torch, front_end = importlib.import_module("torch"), importlib.import_module("fpmix_torch")
        device = "cuda" if torch.cuda.is_available() else "cpu"
        yield (
            "torch",
            _Framework(
                front_end.ops,
                lambda x: torch.from_numpy(x).to(device),
                lambda x: x.cpu().numpy(),
                device,
                backend.choose(None, device),
            ),
        )


def _check(name: str, framework: _Framework) -> bool:
    _line(f"{name} back end", f"{framework.choice.name} on {framework.device}: {framework.choice.reason}")
    failures = [label for label, passed in _self_test(framework) if not passed]
    _line(f"{name} self-test", f"FAILED: {', '.join(failures)}" if failures else "passed")
    return not failures


def _self_test(framework: _Framework) -> Iterator[tuple[str, bool]]:
    """Compares the chosen back end with NumPy."""
    ops, array, to_numpy = framework.ops, framework.array, framework.to_numpy
    grad = np.random.default_rng(0).standard_normal(200_003).astype(np.float16)
    expected = grad.astype(np.float32) / 1024
    (unscaled,), found_inf, norm = ops.unscale([array(grad)], 1024.0)
    yield "unscale", np.array_equal(to_numpy(unscaled), expected) and not found_inf
    yield "norm", bool(np.isclose(float(norm), np.linalg.norm(expected.astype(np.float64)), rtol=1e-4))
    grad[-1] = np.inf
    yield "overflow check", bool(ops.unscale([array(grad)], 1024.0)[1])
    state = ops.update_scale(initial_state(ScaleRule(init_scale=8)), True, ScaleRule())
    yield "scale update", float(state.loss_scale) == 4
