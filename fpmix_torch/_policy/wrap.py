"""`wrap`: a module that runs under a policy."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from fpmix_core.policy.casting import cast_tensors
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.recipe import Recipe
from fpmix_core.policy.rules import check_rules
from fpmix_kernels.pickling import pickled_as
from fpmix_torch._ops import shards
from fpmix_torch._policy import functions, marks
from fpmix_torch._policy.mode import DTYPES, Wrapping, active_mode, entered

Model = TypeVar("Model", bound=nn.Module)


def wrap(model: Model, policy: Policy | Recipe | str) -> Model:
    """Runs a module's matrix products and convolutions in the policy's precisions.

    The model is changed in place and returned; its classes, parameters and `state_dict` keys stay.
    Half precision is `torch.autocast`. `explain` lists what happens to each product. Wrapping a
    wrapped model replaces its policy.
    """
    policy = check(model, policy)
    install(model, policy)
    if policy.param is not None:
        foreign = foreign_parameters(model)
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter not in foreign:
                cast_parameter(parameter, DTYPES[policy.param])
    return model


def policy_of(model: nn.Module) -> Policy | None:
    forward = vars(model).get("forward")
    return forward.wrapping.policy if isinstance(forward, Forward) else None


def cast_parameter(parameter: nn.Parameter, dtype: torch.dtype) -> None:
    """In place, so that optimizers and ties keep it."""
    if parameter.dtype != dtype:
        grad, parameter.grad = parameter.grad, None
        if shards.is_distributed(parameter):
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().to(dtype), parameter.requires_grad))
        else:
            parameter.data = parameter.data.to(dtype)
        parameter.grad = None if grad is None else grad.to(dtype)


def is_foreign(module: nn.Module) -> bool:
    """Whether it is a Transformer Engine layer, which sets its own precisions."""
    return any(base.__module__.partition(".")[0] == "transformer_engine" for base in type(module).__mro__)


def foreign_parameters(model: nn.Module) -> set[nn.Parameter]:
    return {parameter for module in model.modules() if is_foreign(module) for parameter in module.parameters()}


def check(model: Any, policy: Policy | Recipe | str) -> Policy:
    """The policy, once it is known to suit the model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an instance of torch.nn.Module, not {model!r}.")
    if any(isinstance(m, torch.jit.ScriptModule) for m in model.modules()):
        raise TypeError("a policy cannot reach into TorchScript. Wrap the original module instead.")
    policy = Policy.parse(policy)
    check_rules(policy.rules, [name for name, _ in model.named_parameters(remove_duplicate=False)])
    if plan := vars(model).get("_fpmix_plan"):
        return plan._settings.policy_for(policy, vars(model)["_fpmix_fp32_outputs"])
    if policy.param is not None:
        check_casts(model, {p: DTYPES[policy.param] for p in model.parameters() if p.is_floating_point()})
    return policy


def check_not_lazy(model: nn.Module) -> None:
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("this model has lazy parameters, whose sizes are not known yet. Run it once first.")


def check_casts(model: nn.Module, dtypes: dict[nn.Parameter, torch.dtype]) -> None:
    if all(p.dtype == dtype for p, dtype in dtypes.items()):
        return
    if "_fpmix_plan" in vars(model):
        raise ValueError("shard has fixed the weights' types. Give plan the same opt_level and master_weights.")
    states = [module._get_fsdp_state() for module in model.modules() if hasattr(module, "_get_fsdp_state")]  # type: ignore[operator]
    if any(state._is_root is not None for state in states):
        raise ValueError("FSDP2 has fixed the weights' types. Set the model up before its first forward.")


@contextlib.contextmanager
def installed(model: nn.Module, policy: Policy, everywhere: bool = False) -> Iterator[Wrapping]:
    """The policy for a while, with the model's own back afterwards."""
    before = {(module, name): vars(module).get(name) for module in model.modules() for name in _OVERRIDES}
    try:
        yield install(model, policy, everywhere)
    finally:
        for (module, name), value in before.items():
            vars(module).pop(name, None)
            if value is not None:
                vars(module)[name] = value


def install(model: nn.Module, policy: Policy, everywhere: bool = False) -> Wrapping:
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    wrapping = Wrapping(policy, {name: tuple(tied) for tied in names.values() if len(tied) > 1 for name in tied})

    forwards = {prefix: vars(module).get("forward") for prefix, module in model.named_modules()}
    # The submodules that were wrapped on their own keep their policies.
    kept = [f.wrapping for prefix, f in forwards.items() if prefix and isinstance(f, Forward) and not f.prefix]
    foreign = {inner for module in model.modules() if is_foreign(module) for inner in module.modules()}
    passive = Wrapping(policy, {}, passive=True)
    for prefix, module in model.named_modules():
        forward = forwards[prefix]
        if isinstance(forward, Forward):
            if forward.wrapping in kept and not everywhere:
                continue
            forward = forward.own
        forward = Forward(module, forward, passive if module in foreign else wrapping, prefix)
        vars(module).update(forward=forward, _replicate_for_data_parallel=_refuse)
    return wrapping


# What `install` sets on each module.
_OVERRIDES = ("forward", "_replicate_for_data_parallel")


@pickled_as("fpmix_torch._refuse_replication")
def _refuse() -> None:
    raise RuntimeError("nn.DataParallel's replicas would lose the policy. Use DistributedDataParallel.")


@pickled_as("fpmix_torch._Forward")
class Forward:
    """Stands in for a module's `forward`.

    Every submodule has one, because activation checkpointing calls them outside the root's `forward`.
    """

    def __init__(self, module: nn.Module, own: Any, wrapping: Wrapping, prefix: str) -> None:
        self.module = module
        self.own = own
        """The `forward` that the instance had, if it had one besides its class's."""
        self.wrapping = wrapping
        self.prefix = prefix
        self.ran_without_autocast = False
        """Whether the model has ever turned autocast off around this module."""

    @property
    def __wrapped__(self) -> Any:
        """The original, whose signature `inspect` reports."""
        return self.own if self.own is not None else type(self.module).forward.__get__(self.module)

    @property
    def __code__(self) -> Any:
        """torch.export asks for it."""
        return self.__wrapped__.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        mode, wrapping = active_mode(), self.wrapping
        if wrapping.passive:
            with entered(wrapping, "cpu"):
                return self._original(args, kwargs)
        if mode is not None and mode.wrapping is wrapping:
            if wrapping.ambient != "fp32" and not torch.is_autocast_enabled(mode.device):
                self.ran_without_autocast = True
            if mode.tracks and marks.has_unmarked(self.module):
                marks.mark_parameters(self.module, self.prefix, wrapping.aliases)
            return self._original(args, kwargs)

        # A submodule gets here by a call of its own, or by a checkpoint, which has restored autocast.
        device = self._device(args, kwargs)
        stays_on = bool(self.prefix) and torch.is_autocast_enabled(device)
        stays_off = self.ran_without_autocast and not stays_on and torch._C._current_graph_task_id() != -1
        enabled = wrapping.ambient != "fp32" and not stays_off
        if wrapping.needs_weights or (mode is not None and mode.tracks):
            marks.mark_parameters(self.module, self.prefix, wrapping.aliases)
        dtype = DTYPES[wrapping.ambient] if enabled else None
        with torch.autocast(device, dtype=dtype, enabled=enabled), entered(wrapping, device):
            output = self._original(args, kwargs)
        if not self.prefix:
            return cast_tensors(torch, output, wrapping.policy.output)
        return cast_tensors(torch, output, "fp32") if enabled and not stays_on else output

    def _original(self, args: Any, kwargs: Any) -> Any:
        if self.own is not None:
            return self.own(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _device(self, args: Any, kwargs: Any) -> str:
        """The accelerator's type if an input or a parameter is on one, else "cpu"."""
        inputs = functions.tensors_in([*args, *kwargs.values()])
        first = next(iter(self.module.parameters()), None)
        for tensor in inputs if first is None else [first, *inputs]:
            if tensor.device.type not in ("cpu", "meta"):
                return tensor.device.type
        return "cpu"
