"""What reducing gradients in FP8 costs in loss, on two processes. It takes some five minutes."""

import contextlib
import functools
import io
import os
import tempfile
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist

import fpmix_torch
from benchmarks import quality
from examples.demo.in_torch import Run
from examples.demo.task import WEIGHT_DECAY, Task


class Share(Task):
    def batches(self) -> Iterator[np.ndarray]:
        return (batch[dist.get_rank() :: dist.get_world_size()] for batch in super().batches())


def sharded_run(task: Task, reduce_dtype: str) -> Run:
    run = Run(Share(**vars(task)), "fp32")
    plan = fpmix_torch.plan(run.model, torch.zeros(8, 64, dtype=int), memory_budget=1e9, world_size=2)
    fpmix_torch.shard(run.model, plan, reduce_dtype=reduce_dtype)
    run.optimizer = torch.optim.AdamW(run.model.parameters(), weight_decay=WEIGHT_DECAY)
    return run


def on_rank(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store, rank=rank, world_size=2)
    targets = {"fp32": None, "fp8": 0.01}
    runs = {f"reduced in {name}": (functools.partial(sharded_run, reduce_dtype=name), x) for name, x in targets.items()}
    with contextlib.redirect_stdout(io.StringIO()) if rank else contextlib.nullcontext():
        quality.compare("The demo's model on two ranks of FSDP2", runs)
    dist.destroy_process_group()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(on_rank, (f"file://{folder}/store",), 2)
