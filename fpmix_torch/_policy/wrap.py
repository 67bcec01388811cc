"""`wrap`: a module that runs under a policy."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import TypeVar

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from fpmix_core.policy.casting import cast_tensors
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.recipe import Recipe
from fpmix_core.policy.rules import check_rules
from fpmix_core.policy.weights import is_thin
from fpmix_kernels.pickling import pickled_as
from fpmix_torch._compat import fsdp
from fpmix_torch._compat.modules import REPLICATE
from fpmix_torch._ops import shards
from fpmix_torch._policy import functions, marks
from fpmix_torch._policy.functions import Args, Kwargs
from fpmix_torch._policy.mode import Wrapping, active_mode, entered, run_forward
from fpmix_torch._policy.products import DTYPES

Model = TypeVar("Model", bound=nn.Module)

# It is never entered: it only tells whether backward is running.
_TRACKER = ModuleTracker()


def wrap(model: Model, policy: Policy | Recipe | str) -> Model:
    """Runs a module's matrix products and convolutions in the policy's precisions.

    Half precision is `torch.autocast`. `explain` lists what happens to each product. Wrapping a
    wrapped model replaces its policy.

    Args:
        model: Any module but a TorchScript one.
        policy: A `Policy`, a `Recipe`, or a string such as "fp16".

    Returns:
        The same model, changed in place. Its classes, parameters and `state_dict` keys stay.

    Example:
        >>> import fpmix_torch, torch
        >>> model = fpmix_torch.wrap(torch.nn.Linear(2, 2, bias=False), "bf16")
        >>> _ = torch.nn.init.eye_(model.weight)
        >>> y = model(torch.tensor([1.0, 257.0]))
        >>> print(y.tolist(), y.dtype)  # bfloat16 cannot hold 257
        [1.0, 256.0] torch.float32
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


def foreign_modules(model: nn.Module) -> set[nn.Module]:
    return {part for module in model.modules() if is_foreign(module) for part in module.modules()}


def foreign_parameters(model: nn.Module) -> set[nn.Parameter]:
    return {parameter for module in model.modules() if is_foreign(module) for parameter in module.parameters()}


def check(model: object, policy: Policy | Recipe | str) -> Policy:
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
    if any(fsdp.has_run(module) for module in model.modules()):
        raise ValueError("FSDP2 has fixed the weights' types. Set the model up before its first forward.")


def install(model: nn.Module, policy: Policy) -> Wrapping:
    """Puts the policy on every submodule, except those that were wrapped on their own."""
    wrapping = wrapping_for(model, policy)
    passive = Wrapping(policy, {}, passive=True)
    foreign, kept = foreign_modules(model), modules_with_own_policy(model)
    assign(model, {module: passive if module in foreign else wrapping for module in set(model.modules()) - kept})
    return wrapping


def wrapping_for(model: nn.Module, policy: Policy) -> Wrapping:
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    aliases = {name: tuple(tied) for tied in names.values() if len(tied) > 1 for name in tied}
    return Wrapping(policy, aliases, has_thin_layers=any(map(_may_have_one_input, model.modules())))


def _may_have_one_input(module: nn.Module) -> bool:
    """Following weights slows every operation, so the common thin parameters, such as a head's, do not ask for it."""
    if isinstance(module, nn.Linear) and module.in_features != 1:
        return False
    parameters = [p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p)]
    return any(p.ndim == 2 and is_thin(p.shape) for p in parameters)


def modules_with_own_policy(model: nn.Module) -> set[nn.Module]:
    """The submodules that were wrapped on their own, and their parts."""
    forwards = {module: vars(module).get("forward") for module in model.modules()}
    wrapped = {module: forward for module, forward in forwards.items() if isinstance(forward, Forward)}
    inner = {forward.wrapping for module, forward in wrapped.items() if module is not model and not forward.prefix}
    return {module for module, forward in wrapped.items() if forward.wrapping in inner}


def assign(model: nn.Module, wrappings: Mapping[nn.Module, Wrapping]) -> None:
    """Makes each of these parts of the model run under its wrapping."""
    for prefix, module in model.named_modules():
        if module in wrappings:
            own = vars(module).get("forward")
            if isinstance(own, Forward):
                own = own.own
            vars(module).update({"forward": Forward(module, own, wrappings[module], prefix), REPLICATE: _refuse})


@contextlib.contextmanager
def restoring_policies(model: nn.Module) -> Iterator[None]:
    """Undoes what `install` and `assign` do inside it."""
    before = {(module, name): vars(module).get(name) for module in model.modules() for name in ("forward", REPLICATE)}
    try:
        yield
    finally:
        for (module, name), value in before.items():
            vars(module).pop(name, None)
            if value is not None:
                vars(module)[name] = value


@pickled_as("fpmix_torch._refuse_replication")
def _refuse() -> None:
    raise RuntimeError("nn.DataParallel's replicas would lose the policy. Use DistributedDataParallel.")


@pickled_as("fpmix_torch._Forward")
class Forward:
    """Stands in for a module's `forward`.

    Every submodule has one, because activation checkpointing calls them outside the root's `forward`.
    """

    def __init__(self, module: nn.Module, own: Callable[..., object] | None, wrapping: Wrapping, prefix: str) -> None:
        self.module = module
        self.own = own
        """The `forward` that the instance had, if it had one besides its class's."""
        self.wrapping = wrapping
        self.prefix = prefix
        self.ran_without_autocast = False
        """Whether the model has ever turned autocast off around this module."""

    @property
    def __wrapped__(self) -> Callable[..., object]:
        """The original, whose signature `inspect` reports."""
        return self.own if self.own is not None else type(self.module).forward.__get__(self.module)

    @property
    def __code__(self) -> CodeType:
        """torch.export asks for it."""
        return self.__wrapped__.__code__

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        mode, wrapping = active_mode(), self.wrapping
        if wrapping.passive:
            with entered(wrapping, "cpu"):
                return run_forward(self.module, self.own, args, kwargs)
        if mode is not None and mode.wrapping is wrapping:
            if wrapping.ambient != "fp32" and not torch.is_autocast_enabled(mode.device):
                self.ran_without_autocast = True
            if mode.tracks and marks.has_unmarked(self.module):
                marks.mark_parameters(self.module, self.prefix, wrapping.aliases)
            return run_forward(self.module, self.own, args, kwargs)

        # A submodule gets here by a call of its own, or by a checkpoint, which has restored autocast.
        device = self._device(args, kwargs)
        stays_on = bool(self.prefix) and torch.is_autocast_enabled(device)
        stays_off = self.ran_without_autocast and not stays_on and _TRACKER.is_bw
        enabled = wrapping.ambient != "fp32" and not stays_off
        if wrapping.needs_weights or (mode is not None and mode.tracks):
            marks.mark_parameters(self.module, self.prefix, wrapping.aliases)
        dtype = DTYPES[wrapping.ambient] if enabled else None
        with torch.autocast(device, dtype=dtype, enabled=enabled), entered(wrapping, device):
            output = run_forward(self.module, self.own, args, kwargs)
        if not self.prefix:
            return cast_tensors(torch, output, wrapping.policy.output)
        return cast_tensors(torch, output, "fp32") if enabled and not stays_on else output

    def _device(self, args: Args, kwargs: Kwargs) -> str:
        """The accelerator's type if an input or a parameter is on one, else "cpu"."""
        inputs = functions.tensors_in([*args, *kwargs.values()])
        first = next(iter(self.module.parameters()), None)
        for tensor in inputs if first is None else [first, *inputs]:
            if tensor.device.type not in ("cpu", "meta"):
                return tensor.device.type
        return "cpu"
