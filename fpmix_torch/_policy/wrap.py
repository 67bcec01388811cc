"""`wrap`: a module that runs under a policy."""

from typing import Any, TypeVar

import torch
from torch import nn

from fpmix.config import Policy
from fpmix.config.casting import cast_tensors
from fpmix.config.rules import check_rules
from fpmix_torch._policy import functions, marks
from fpmix_torch._policy.mode import DTYPES, PolicyMode, Wrapping, active_mode

Model = TypeVar("Model", bound=nn.Module)


def wrap(model: Model, policy: Policy | str) -> Model:
    """Runs a module's matrix products and convolutions in the policy's precisions.

    The model is changed in place and returned; its classes, parameters and `state_dict` keys stay.
    Half precision is `torch.autocast`. `explain` lists what happens to each product. Wrapping a
    wrapped model replaces its policy.
    """
    policy = check(model, policy)
    install(model, policy)
    if policy.param is not None:
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.dtype != DTYPES[policy.param]:
                grad, parameter.grad = parameter.grad, None
                parameter.data = parameter.data.to(DTYPES[policy.param])
                parameter.grad = None if grad is None else grad.to(parameter.dtype)
    return model


def check(model: Any, policy: Policy | str) -> Policy:
    """The policy, once it is known to suit the model."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an instance of torch.nn.Module, not {model!r}.")
    if any(isinstance(m, torch.jit.ScriptModule) for m in model.modules()):
        raise TypeError("a policy cannot reach into TorchScript. Wrap the original module instead.")
    policy = Policy.parse(policy)
    check_rules(policy.rules, [name for name, _ in model.named_parameters(remove_duplicate=False)])
    return policy


def install(model: nn.Module, policy: Policy) -> Wrapping:
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    wrapping = Wrapping(policy, {name: tuple(tied) for tied in names.values() if len(tied) > 1 for name in tied})

    replaced = getattr(vars(model).get("forward"), "wrapping", None)
    for prefix, module in model.named_modules():
        forward = vars(module).get("forward")
        if isinstance(forward, Forward):
            if forward.wrapping is not replaced:
                continue  # Wrapped on its own, and so under its own policy.
            forward = forward.own
        module.forward = Forward(module, forward, wrapping, prefix)
    return wrapping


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
        self.autocast = True
        """False if the model last called this module with autocast off, which a rerun must repeat."""

    @property
    def __wrapped__(self) -> Any:
        """The original, whose signature `inspect` reports."""
        return self.own if self.own is not None else type(self.module).forward.__get__(self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        mode = active_mode()
        if mode is not None and mode.wrapping is self.wrapping:
            if self.autocast != (enabled := torch.is_autocast_enabled(mode.device)):
                self.autocast = enabled
            if mode.tracks and marks.has_unmarked(self.module):
                marks.mark_parameters(self.module, self.prefix, self.wrapping.aliases)
            return self._original(args, kwargs)

        device = self._device(args, kwargs)
        ambient = self.wrapping.ambient
        enabled = ambient != "fp32" and (self.autocast or not self.prefix)
        with torch.autocast(device, dtype=None if ambient == "fp32" else DTYPES[ambient], enabled=enabled):
            if self.wrapping.needs_weights or (mode is not None and mode.tracks):
                marks.mark_parameters(self.module, self.prefix, self.wrapping.aliases)
            if mode is None:
                with PolicyMode(self.wrapping, device):
                    output = self._original(args, kwargs)
            else:
                outer = mode.wrapping, mode.tracks
                mode.wrapping, mode.tracks = self.wrapping, mode.tracks or self.wrapping.needs_weights
                try:
                    output = self._original(args, kwargs)
                finally:
                    mode.wrapping, mode.tracks = outer
        return output if self.prefix else cast_tensors(torch, output, self.wrapping.policy.output)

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
