"""Float32 masters that stand in for half-precision weights inside an optimizer."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from fpmix_kernels.pickling import pickled_as

HALF = (torch.float16, torch.bfloat16)


@pickled_as("fpmix_torch._Masters")
class MasterWeights:
    """The optimizer steps the masters, and the model keeps computing with the weights."""

    def __init__(self) -> None:
        self.weights: dict[Tensor, Tensor] = {}
        """The weight of each master."""
        self._grad_dtypes: dict[Tensor, torch.dtype | None] = {}
        """What `grad_dtype` was, for each weight that now shows its master's gradient."""

    def adopt(
        self, optimizer: torch.optim.Optimizer, group: dict[str, Any], soon_half: Collection[Tensor] = ()
    ) -> None:
        """Swaps a group's half weights, and those about to be cast, for masters. State moves along."""
        masters = {weight: master for master, weight in self.weights.items()}
        for i, weight in enumerate(group["params"]):
            if weight.dtype not in HALF and weight not in soon_half:
                continue
            if weight not in masters:
                masters[weight] = torch.nn.Parameter(weight.detach().to(torch.float32, copy=True))
                self.weights[masters[weight]] = weight
            group["params"][i] = masters[weight]
            if weight in optimizer.state:
                state = optimizer.state.pop(weight)
                optimizer.state[masters[weight]] = {
                    key: x.float() if isinstance(x, Tensor) and x.dtype in HALF else x for key, x in state.items()
                }

    def share_gradients(self) -> None:
        """Shows each weight its master's unscaled gradient, so that code which edits `.grad` works."""
        for master, weight in self.weights.items():
            if master.grad is not None:
                self._grad_dtypes[weight] = weight.grad_dtype
                weight.grad = None
                weight.grad_dtype = torch.float32
                weight.grad = master.grad

    def release_gradients(self) -> None:
        """Ends `share_gradients`. Both lose the gradient, so that no stale one can be applied."""
        for master in self.weights:
            master.grad = None
        for weight, dtype in self._grad_dtypes.items():
            weight.grad = None
            weight.grad_dtype = dtype
        self._grad_dtypes.clear()

    @torch.no_grad()
    def follow_weights(self) -> None:
        """Takes the weights' gradients, and any value that something else has changed."""
        for master, weight in self.weights.items():
            master.grad = weight.grad
            if weight.grad is not None:
                torch.where(master.to(weight.dtype) == weight, master, weight, out=master)

    @torch.no_grad()
    def update_weights(self) -> None:
        """Rounds the masters that were stepped into their weights."""
        for master, weight in self.weights.items():
            if master.grad is not None:
                weight.copy_(master)

    def state_dict(self, params: list[Tensor]) -> dict[int, Tensor]:
        """The masters, by their index among `params`."""
        return {i: p.detach() for i, p in enumerate(params) if p in self.weights}

    def check(self, params: list[Tensor], saved: Mapping[int, Tensor]) -> None:
        shapes = {i: x.shape for i, x in self.state_dict(params).items()}
        if {i: x.shape for i, x in saved.items()} != shapes:
            raise ValueError(
                "the saved float32 masters do not match this optimizer's half-precision parameters. "
                "Configure the same model with the same policy.param, or drop the 'masters' entry."
            )

    @torch.no_grad()
    def load_state_dict(self, params: list[Tensor], saved: Mapping[int, Tensor]) -> None:
        for i, value in saved.items():
            params[i].copy_(value)
