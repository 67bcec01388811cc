"""torch on one device, as the self-test drives it."""

import functools

import torch

from fpmix_kernels.moments import Item, Verdict
from fpmix_kernels.selftest import Probe
from fpmix_torch import ops
from fpmix_torch._ops import adam


def probe(device: torch.device) -> Probe:
    return Probe(
        ops,
        array=lambda x: torch.tensor(x, device=device),
        values=lambda x: x.float().cpu().numpy(),
        dtype=functools.partial(getattr, torch),
        adam=_stepped,
    )


def _stepped(item: Item, verdict: Verdict, backend: str) -> torch.Tensor:
    adam.step_([item], verdict, 0, backend)
    return item.weight
