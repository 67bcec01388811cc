"""`shard`: carries out a plan on FSDP2."""

import warnings
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from fpmix_core.planning.plan import Plan, for_model
from fpmix_torch._distributed.collectives import ForFsdp
from fpmix_torch._distributed.profile import check_unsharded, floating, stored_dtypes
from fpmix_torch._distributed.replicated import Replicated
from fpmix_torch._distributed.tidy import Tidy
from fpmix_torch._optim import fp8_training
from fpmix_torch._policy.mode import DTYPES
from fpmix_torch._policy.wrap import Model, cast_parameter, policy_of, wrap


def shard(
    model: Model,
    plan: Plan,
    *,
    compute_dtype: Any = None,
    reduce_dtype: Any = None,
    fp32_outputs: bool | None = None,
    cpu_offload: bool | None = None,
    pin_memory: bool | None = None,
    memory_fraction: float | None = None,
) -> Model:
    """Shards the model over all ranks, in place, and returns it. Make the optimizer afterwards.

    An option that differs from the plan's setting of that name has the planner choose again.

    Args:
        fp32_outputs: False returns the compute type. The default is the policy's, which is float32 unless set.
        pin_memory: Whether what is offloaded is page-locked. The default is true on a GPU.
    """
    from torch.distributed import fsdp

    check_unsharded(model)
    options = {"compute_dtype": compute_dtype, "reduce_dtype": reduce_dtype, "cpu_offload": cpu_offload}
    weights = floating(model)
    plan = for_model(plan, "torch", weights, options | {"memory_fraction": memory_fraction})
    settings, device = plan._settings, _device(plan)
    policy = settings.policy_for(policy_of(model), fp32_outputs)
    if pin_memory and device.type == "cpu":
        raise ValueError("pin_memory=True needs a GPU. Leave it out.")
    if fp8_training.is_set_up(model):
        raise ValueError(fp8_training.NOT_SHARDED)
    saved = model.state_dict().keys()
    if lost := [name for name, buffer in model.named_buffers() if buffer.is_meta and name not in saved]:
        warnings.warn(
            f"no checkpoint holds the buffers {', '.join(lost[:4])}. Compute them after to_empty.", stacklevel=2
        )

    if policy is not None:
        wrap(model, policy)
    for weight, dtype in stored_dtypes(model, settings).items():
        cast_parameter(weight, dtype)
        weight.data = weight.data.contiguous()
    sharded = {weights[name] for chunk in plan.chunks for name in chunk.parameters}
    replicated = {name: p for name, p in model.named_parameters() if p not in sharded}
    for p in replicated.values():
        p.data = p.data if p.is_meta else p.data.to(device)

    # FP8 arrives as bf16. Before it leaves, a gradient is float32, so that microbatches add up exactly.
    precision = fsdp.MixedPrecisionPolicy(
        DTYPES.get(settings.gathered, torch.bfloat16), DTYPES.get(settings.reduced, torch.float32), None, False
    )
    mesh = dist.device_mesh.init_device_mesh(device.type, (plan.world_size,))
    on_host = fsdp.CPUOffloadPolicy(device.type != "cpu" if pin_memory is None else pin_memory)
    chunks = {chunk.module: chunk for chunk in plan.chunks}
    modules: list[Any] = []
    for path in [*filter(None, chunks), ""]:
        module: Any = fsdp.fully_shard(
            model.get_submodule(path),
            mesh=mesh,
            reshard_after_forward=path in chunks and chunks[path].reshard,
            mp_policy=precision,
            offload_policy=on_host if path in chunks and chunks[path].offload else fsdp.OffloadPolicy(),
            ignored_params=set(replicated.values()),
        )
        if settings.gathered == "fp8":
            module.set_custom_all_gather(ForFsdp())
        if settings.reduced == "fp8":
            module.set_custom_reduce_scatter(ForFsdp())
        modules.append(module)
    Tidy([modules[-1], *modules[:-1]])
    if replicated:
        Replicated(model, replicated)
    for weight in sharded:
        weight.grad, weight.data, weight.__class__ = None, weight.new_empty(0), _Replaced
    vars(model).update(_fpmix_plan=plan, _fpmix_fp32_outputs=fp32_outputs)
    return model


def _device(plan: Plan) -> torch.device:
    if not dist.is_initialized():
        raise RuntimeError("shard needs a process group. Call torch.distributed.init_process_group() first.")
    if dist.get_world_size() != plan.world_size:
        raise ValueError(f"the plan is for {plan.world_size} ranks, but there are {dist.get_world_size()}. Plan again.")
    on_gpu = "nccl" in dist.get_backend_config() and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


class _Replaced(nn.Parameter):
    """A parameter that FSDP2 has swapped out. An optimizer that held it would silently train nothing."""

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise RuntimeError("shard has replaced this parameter. Make the optimizer, and call initialize, after shard.")
