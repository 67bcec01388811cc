"""Lets pickles from commit 8d42a6d find the private paths and attributes that they name."""

import functools
import pkgutil
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

OLD_NAMES = {
    "fpmix.config.policy.Policy": "fpmix.config.Policy",
    "fpmix.config.recipe.Recipe": "fpmix.config.Recipe",
    "fpmix.config.explanation.Explanation": "fpmix.config.Explanation",
    "fpmix.config.explanation.Product": "fpmix.config._ExplanationRow",
    "fpmix.config.explanation.Untouched": "fpmix.config._UntouchedRow",
    "fpmix.config.memory.MemoryReport": "fpmix.config.MemoryReport",
    "fpmix.config.auditing.records.Statistics": "fpmix.config._AuditStatistics",
    "fpmix.config.auditing.report.Audit": "fpmix.config.Audit",
    "fpmix.config.auditing.report.Row": "fpmix.config._AuditRow",
    "fpmix.config.planning.plan.Plan": "fpmix.config.Plan",
    "fpmix.config.planning.plan.Chunk": "fpmix.config._PlanChunk",
    "fpmix.config.planning.profile.Parameter": "fpmix.config._PlanParameter",
    "fpmix.config.planning.profile.Profile": "fpmix.config._PlanProfile",
    "fpmix.config.planning.settings.Settings": "fpmix.config._PlanSettings",
    "fpmix_kernels.formats.QTensor": "fpmix.config._QTensor",
    "fpmix_kernels.scale_rule.ScaleRule": "fpmix.config.ScaleRule",
    "fpmix_kernels.scale_rule.ScalerState": "fpmix.config.ScalerState",
    "fpmix._layers.for_linen.Dense": "fpmix.linen.Dense",
    "fpmix._layers.for_nnx.Linear": "fpmix.nnx.Linear",
    "fpmix._lowbit.state.AdamState": "fpmix._AdamState",
    "fpmix._ops.dot.DotGeneral": "fpmix._DotGeneral",
    "fpmix._policy.for_linen._wrapped_type": "fpmix._wrapped_linen_type",
    "fpmix._policy.for_nnx._wrapped_type": "fpmix._wrapped_nnx_type",
    "fpmix._policy.masters.MasterState": "fpmix._MasterState",
    "fpmix._policy.subclass._blank": "fpmix._blank_module",
    "fpmix._scaling.handoff.ReductionState": "fpmix._ReductionState",
    "fpmix._scaling.nnx_optimizer.Optimizer": "fpmix.nnx.Optimizer",
    "fpmix._scaling.train_state.TrainState": "fpmix.linen.TrainState",
    "fpmix._scaling.transform.ScaledState": "fpmix._ScaledState",
    "fpmix_torch._configure._call_widened": "fpmix_torch._call_widened",
    "fpmix_torch._configure._widen_inputs": "fpmix_torch._widen_inputs",
    "fpmix_torch._linear.Linear": "fpmix_torch.Linear",
    "fpmix_torch._lowbit.adam.Adam": "fpmix_torch.Adam",
    "fpmix_torch._lowbit.adam.AdamW": "fpmix_torch.AdamW",
    "fpmix_torch._lowbit.fp8_training._Hook": "fpmix_torch._Fp8GradientsHook",
    "fpmix_torch._policy.mode.Wrapping": "fpmix_torch._Wrapping",
    "fpmix_torch._policy.wrap.Forward": "fpmix_torch._Forward",
    "fpmix_torch._policy.wrap._refuse": "fpmix_torch._refuse_replication",
    "fpmix_torch._scaling.grad_scaler.GradScaler": "fpmix_torch.GradScaler",
    "fpmix_torch._scaling.keeper.Keeper": "fpmix_torch._LossScale",
    "fpmix_torch._scaling.masters.Masters": "fpmix_torch._Masters",
    "fpmix_torch._scaling.optimizer.ScaledOptimizer": "fpmix_torch._ScaledOptimizer",
    "fpmix_torch._scaling.tensor_scaler.TensorScaler": "fpmix_torch.TensorScaler",
}

# For each class, by the path that it is pickled as: the old name of an attribute, and its name now.
OLD_ATTRIBUTES: dict[str, dict[str, str]] = {
    "fpmix_torch.GradScaler": {"_keeper": "_loss_scale", "_unscales_once": "_allows_repeated_unscale"},
    "fpmix_torch.TensorScaler": {"_keeper": "_loss_scale", "_verdicts": "_results"},
}

_Value = TypeVar("_Value")


def with_new_attributes(public_path: str, state: Mapping[str, _Value]) -> dict[str, _Value]:
    """For a `__setstate__`: the attributes of a pickled instance of that class, under their names of today."""
    renamed = OLD_ATTRIBUTES[public_path]
    return {renamed.get(name, name): value for name, value in state.items()}


def restore(package: str) -> None:
    """Called as `package` finishes loading. It loads none of what the old names lead to.

    A module that is gone gets a stand-in. One that is still there keeps its own names, and gets those that it lacks
    if it is loaded by now.
    """
    root = Path(sys.modules[package].__path__[0])
    for module in {path.rpartition(".")[0] for path in OLD_NAMES if path.startswith(f"{package}.")}:
        parts = module.split(".")
        for depth in range(2, len(parts) + 1):
            name, place = ".".join(parts[:depth]), root.joinpath(*parts[1:depth])
            if not (place.with_suffix(".py").exists() or (place / "__init__.py").exists()):
                sys.modules.setdefault(name, types.ModuleType(name))
        if module in sys.modules:
            vars(sys.modules[module])["__getattr__"] = functools.partial(_find, module)


def _find(module: str, name: str) -> object:
    if f"{module}.{name}" not in OLD_NAMES:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return pkgutil.resolve_name(":".join(OLD_NAMES[f"{module}.{name}"].rsplit(".", 1)))
