"""Keeps `grads="fp8"` in force on a model, through copies, thawed weights and DDP."""

from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fpmix_kernels.pickling import pickled_as
from fpmix_torch._distributed import backward
from fpmix_torch._distributed.collectives import ddp_hook
from fpmix_torch._ops import shards
from fpmix_torch._state import fp8_gradient

NOT_SHARDED = "FSDP2 keeps each rank's share of a gradient in the weight's type. Leave out grads='fp8'."


def set_up(model: nn.Module, as_fp8: dict[str, bool]) -> None:
    """The weights that `as_fp8` does not name stay as an earlier call left them."""
    for hook in _hooks(model):
        as_fp8 = dict.fromkeys(hook.names, True) | as_fp8
        for handle in hook.handles:
            handle.remove()
    if names := [name for name, wanted in as_fp8.items() if wanted]:
        _Hook(model, names)


def is_set_up(model: nn.Module) -> bool:
    return any(map(_hooks, model.modules()))


def _hooks(model: nn.Module) -> list["_Hook"]:
    return [hook for hook in model._forward_pre_hooks.values() if isinstance(hook, _Hook)]


@pickled_as("fpmix_torch._Fp8GradientsHook")
class _Hook:
    """Runs before each forward, since a copied or thawed weight has no hooks of its own yet."""

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        self.names = frozenset(names)
        self.handles = model.register_forward_pre_hook(self), model.register_forward_hook(self.after_forward)
        self.attach(model)

    def __call__(self, model: nn.Module, _: Any) -> None:
        ddp: Any = DistributedDataParallel._active_ddp_module
        if ddp is not None and not any(hook is ddp_hook for hook, _ in ddp._comm_hooks):
            raise RuntimeError(
                "under DDP, FP8 gradients need fpmix's hook. Use grads='bf16', or call\n"
                "    model.register_comm_hook(None, fpmix_torch.collectives.ddp_hook)"
            )
        if ddp is not None:
            torch.compiler.disable(self.attach)(model, waits=True)
        elif not torch.compiler.is_compiling():
            self.attach(model)

    def attach(self, model: nn.Module, waits: bool = False) -> None:
        for weight in self.weights(model):
            if shards.is_distributed(weight) or hasattr(model, "_get_fsdp_state"):
                raise RuntimeError(NOT_SHARDED)
            fp8_gradient.store_as_fp8(weight, waits)

    def after_forward(self, model: nn.Module, args: Any, output: Any) -> None:
        if DistributedDataParallel._active_ddp_module is not None:
            torch.compiler.disable(self.finish_later)(model, output)

    def finish_later(self, model: nn.Module, output: Any) -> None:
        def finish() -> None:
            for weight in self.weights(model):
                fp8_gradient.finish(weight)

        backward.at_start(output, lambda: backward.after_this(finish))

    def weights(self, model: nn.Module) -> list[nn.Parameter]:
        return [p for name, p in model.named_parameters() if name in self.names and isinstance(p, nn.Parameter)]
