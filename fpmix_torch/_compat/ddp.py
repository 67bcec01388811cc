"""What DDP does not tell the model inside it: that it is there, and how it will reduce the gradients."""

from torch.nn.parallel import DistributedDataParallel


def running() -> DistributedDataParallel | None:
    """The DDP whose forward is under way."""
    return DistributedDataParallel._active_ddp_module


def has_comm_hook(ddp: DistributedDataParallel, hook: object) -> bool:
    return any(registered is hook for registered, _ in ddp._comm_hooks)
