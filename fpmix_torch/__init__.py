"""Mixed-precision training for PyTorch."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ImportError("fpmix_torch needs PyTorch. Install it, or install fpmix with its [torch] extra.")

from fpmix.config import Plan, Policy, Recipe, ScalerState, ScaleRule
from fpmix_torch import collectives, ops
from fpmix_torch._audit.audit import audit
from fpmix_torch._configure import configure
from fpmix_torch._linear import Linear
from fpmix_torch._lowbit.adam import Adam, AdamW
from fpmix_torch._lowbit.initialize import initialize
from fpmix_torch._lowbit.memory import memory_report
from fpmix_torch._policy.explain import explain
from fpmix_torch._policy.wrap import wrap
from fpmix_torch._scaling.grad_scaler import GradScaler
from fpmix_torch._scaling.gradients import clip_grad_norm_
from fpmix_torch._scaling.tensor_scaler import TensorScaler
from fpmix_torch._sharding.checkpoint import export, load, save
from fpmix_torch._sharding.profile import plan
from fpmix_torch._sharding.shard import shard

__all__ = [
    "Adam",
    "AdamW",
    "GradScaler",
    "Linear",
    "Plan",
    "Policy",
    "Recipe",
    "ScaleRule",
    "ScalerState",
    "TensorScaler",
    "audit",
    "clip_grad_norm_",
    "collectives",
    "configure",
    "explain",
    "export",
    "initialize",
    "load",
    "memory_report",
    "ops",
    "plan",
    "save",
    "shard",
    "wrap",
]
