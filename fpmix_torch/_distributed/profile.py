"""`plan` for torch: runs one step on fake tensors, and asks the planner."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from fpmix_core.planning.plan import Plan, solve
from fpmix_core.planning.profile import Parameter, Profile
from fpmix_core.planning.settings import Settings
from fpmix_torch._distributed import backward
from fpmix_torch._distributed.peak import Peak
from fpmix_torch._ops import shards
from fpmix_torch._policy.mode import DTYPES
from fpmix_torch._policy.wrap import check, check_not_lazy, foreign_parameters, policy_of, wrap
from fpmix_torch._setup.initialize import narrowable


def plan(
    model: nn.Module,
    /,
    *inputs: Any,
    memory_budget: float,
    world_size: int,
    kwargs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Plan:
    """Chooses how to shard and offload a model so that training fits `memory_budget` bytes on each device.

    It traces `model(*inputs, **kwargs)`, for one device's batch, and allocates nothing. The model may be on
    the meta device, and is not changed. The manual's "Many devices" lists the `settings`.
    """
    chosen = Settings.of({"memory_budget": memory_budget, "world_size": world_size, **settings})
    check_unsharded(model)
    return solve(_profile(model, inputs, dict(kwargs or {}), chosen), chosen)


def check_unsharded(model: Any) -> None:
    check(model, "fp32")
    check_not_lazy(model)
    wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    if any(map(shards.is_distributed, model.parameters())) or any(isinstance(m, wrappers) for m in model.modules()):
        raise ValueError("this model is distributed already. Pass the plain model.")


def floating(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.is_floating_point()}


def stored_dtypes(model: nn.Module, settings: Settings) -> dict[nn.Parameter, torch.dtype]:
    large, foreign = narrowable(model), foreign_parameters(model)
    return {
        p: DTYPES[settings.stored if name in large else "fp32"]
        for name, p in floating(model).items()
        if p not in foreign
    }


def _profile(model: nn.Module, inputs: Any, kwargs: Any, settings: Settings) -> Profile:
    mode, large = FakeTensorMode(allow_non_fake_inputs=True), narrowable(model)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def fake(x: Tensor) -> Tensor:
        dtype = stored.get(id(x), x.dtype)
        with mode:
            made = torch.empty(x.shape, dtype=dtype, device=device, requires_grad=x.requires_grad)
            return nn.Parameter(made, x.requires_grad) if isinstance(x, nn.Parameter) else made

    stored = {id(p): dtype for p, dtype in stored_dtypes(model, settings).items()}
    attributes = [x for module in model.modules() for x in vars(module).values() if isinstance(x, Tensor)]
    twin = copy.deepcopy(model, {id(x): fake(x) for x in (*model.parameters(), *model.buffers(), *attributes)})
    if policy := settings.policy_for(policy_of(model)):
        wrap(twin, policy)
    inputs, kwargs = tree_map_only(Tensor, fake, (inputs, kwargs))
    watcher, peak = _Watcher(twin), Peak([*twin.parameters(), *twin.buffers()])
    for p in twin.parameters():
        if p.requires_grad:
            p.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))  # The plan counts these itself.
    try:
        with mode, peak, torch.enable_grad():
            with watcher:
                results = [x for x in backward.tensors_of(twin(*inputs, **kwargs)) if x.requires_grad]
            if losses := [x for x in results if not x.ndim] or results:
                torch.autograd.backward(losses, [torch.ones_like(x) for x in losses])
    except RuntimeError as error:
        error.add_note("plan runs the model on tensors with no values, so its forward must not depend on any.")
        raise
    modules = watcher.modules()
    parameters = [
        Parameter(name, tuple(p.shape), p.requires_grad, name in large, modules[id(p)])
        for name, p in sorted(floating(twin).items(), key=lambda pair: watcher.turn_of(pair[1]))
    ]
    return Profile("torch", tuple(parameters), peak.bytes)


class _Watcher(TorchDispatchMode):
    """Notes which modules are running whenever a parameter is read."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.running: list[str] = []
        self.called: set[str] = set()
        self.uses: dict[int, tuple[int, set[str]]] = {}
        self.names: dict[int, list[str]] = {}
        for name, p in model.named_parameters(remove_duplicate=False):
            self.names.setdefault(id(p), []).append(name)
        for name, module in model.named_modules():
            module.register_forward_pre_hook(lambda *_, name=name: self.enter(name), prepend=True)
            module.register_forward_hook(self.leave)

    def enter(self, name: str) -> None:
        self.running.append(name)
        self.called.add(name)

    def leave(self, *_: Any) -> None:
        self.running.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "prim":
            for x in tree_leaves((args, kwargs)):
                if id(x) in self.names:
                    self.uses.setdefault(id(x), (len(self.uses), set(self.running)))[1].intersection_update(
                        self.running
                    )
        return func(*args, **kwargs or {})

    def turn_of(self, p: Tensor) -> int:
        return self.uses[id(p)][0] if id(p) in self.uses else len(self.uses)

    def modules(self) -> dict[int, tuple[str, ...]]:
        """Each parameter's modules that can be a group of FSDP2's.

        A group takes all that its module holds, and gathers it only while the module is being called.
        """
        owners, fit = {}, set(self.called)
        for key, names in self.names.items():
            paths = [tuple(itertools.accumulate(name.split(".")[:-1], "{}.{}".format)) for name in names]
            running = self.uses[key][1] if key in self.uses else self.called
            fit -= set().union(*paths) - running.intersection(*paths)
            owners[key] = paths[0]
        return {key: tuple(path for path in paths if path in fit) for key, paths in owners.items()}
