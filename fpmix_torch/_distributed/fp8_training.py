"""Keeps `grads="fp8"` in force on a model, through copies, thawed weights and DDP."""

import torch
from torch import nn

from fpmix_kernels.pickling import pickled_as
from fpmix_torch._compat import ddp, fsdp
from fpmix_torch._compat.module_state import forward_pre_hooks
from fpmix_torch._distributed import backward
from fpmix_torch._distributed.collectives import ddp_hook
from fpmix_torch._ops import shards
from fpmix_torch._state import fp8_gradient

NOT_SHARDED = "FSDP2 keeps each rank's share of a gradient in the weight's type. Leave out grads='fp8'."


def set_up(model: nn.Module, stores_fp8: dict[str, bool]) -> None:
    """The weights that `stores_fp8` does not name stay as an earlier call left them."""
    for earlier in _hooks(model):
        stores_fp8 = dict.fromkeys(earlier.names, True) | stores_fp8
        for handle in earlier.handles:
            handle.remove()
    if names := [name for name, wanted in stores_fp8.items() if wanted]:
        Fp8GradientsHook(model, names).attach(model)


def is_set_up(model: nn.Module) -> bool:
    return any(_hooks(module) for module in model.modules())


def _hooks(model: nn.Module) -> list["Fp8GradientsHook"]:
    return [hook for hook in forward_pre_hooks(model) if isinstance(hook, Fp8GradientsHook)]


@pickled_as("fpmix_torch._Fp8GradientsHook")
class Fp8GradientsHook:
    """Runs before each forward, since a copied or thawed weight has no hooks of its own yet.

    A pickled model names `after_forward`, so that method must keep its name.
    """

    def __init__(self, model: nn.Module, names: list[str]) -> None:
        self.names = frozenset(names)
        self.handles = model.register_forward_pre_hook(self), model.register_forward_hook(self.after_forward)

    def __call__(self, model: nn.Module, args: object) -> None:
        replica = ddp.running()
        if replica is None:
            if not torch.compiler.is_compiling():
                self.attach(model)
        elif ddp.has_comm_hook(replica, ddp_hook):
            torch.compiler.disable(self.attach)(model, waits=True)
        else:
            raise RuntimeError(
                "under DDP, FP8 gradients need fpmix's hook. Use grads='bf16', or call\n"
                "    model.register_comm_hook(None, fpmix_torch.collectives.ddp_hook)"
            )

    def attach(self, model: nn.Module, waits: bool = False) -> None:
        """If it `waits`, each gradient stays as it is until DDP has reduced it."""
        for weight in self.weights(model):
            if shards.is_distributed(weight) or fsdp.is_sharded(model):
                raise RuntimeError(NOT_SHARDED)
            fp8_gradient.store_as_fp8(weight, waits)

    def after_forward(self, model: nn.Module, args: object, output: object) -> None:
        if ddp.running() is not None:
            torch.compiler.disable(self.finish_later)(model, output)

    def finish_later(self, model: nn.Module, output: object) -> None:
        def finish() -> None:
            for weight in self.weights(model):
                fp8_gradient.finish(weight)

        backward.at_start(output, lambda: backward.at_end(finish))

    def weights(self, model: nn.Module) -> list[nn.Parameter]:
        return [p for name, p in model.named_parameters() if name in self.names and isinstance(p, nn.Parameter)]
