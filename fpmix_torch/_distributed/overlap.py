"""Runs the reductions of DDP's buckets beside backward, one after the other, in the order of the hook's calls.

A reduction is two collectives with a sum between them. Were the second started by a callback of the first, timing would
decide its place among the group's other collectives, and the ranks would disagree. So:

- With NCCL the hook itself starts both. That only queues work, on a stream that backward does not wait for.
- With gloo the sum has to wait on the host. A thread does so, and sends tagged messages, which need no such place.
"""

import concurrent.futures
import contextlib
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from fpmix_torch._distributed import messages


class BucketQueue:
    """Serves one group on one device. It must not hold the group, or neither would ever be freed."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._devices: list[int | str | torch.device] = [] if device.type == "cpu" else [device]
        # A high priority, since the network idles while these kernels wait behind backward's.
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._thread = None
        if messages.can_send_tagged(group, device):
            self._thread = concurrent.futures.ThreadPoolExecutor(1, "fpmix-ddp")
        self.transport = messages.TaggedMessages if self._thread else messages.Collectives
        # One weight of each bucket that has failed and not come again, by its id. So a backward pass that has an error
        # to raise may still be under way.
        self._failed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def start(self, reduce: Callable[[], None], buffer: Tensor, weights: Sequence[Tensor]) -> Future[Tensor]:
        """Has `reduce` change `buffer`, which holds the gradients of `weights`. The future gives it, or the error."""
        for weight in weights:
            self._failed.pop(id(weight), None)
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(buffer.device))
            buffer.record_stream(self._stream)
        outcome: Future[Any] = Future(devices=self._devices)
        result = outcome.then(_buffer_or_raise)
        self._submit(lambda: self._run(reduce, buffer, weights[0], outcome))
        # DDP raises at the first failed bucket and waits for no later one, which would then write over the next step's
        # gradients. So an error comes after the buckets already queued, and those yet to come finish here.
        if self._failed:
            self._finish_all()
        return result

    def _run(self, reduce: Callable[[], None], buffer: Tensor, weight: Tensor, outcome: Future[Any]) -> None:
        try:
            with contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
                reduce()
                # On a GPU this records an event on our stream, and whoever waits for the future waits for that.
                outcome.set_result(buffer)
        except Exception:
            # As text: the exception would hold this frame and so the future, a cycle that Python cannot see or free.
            error = traceback.format_exc()
            self._failed[id(weight)] = weight
            self._submit(lambda: self._report(error, outcome))

    def _report(self, error: str, outcome: Future[Any]) -> None:
        try:
            self._finish_stream()
        finally:
            outcome.set_result(error)

    def _submit(self, work: Callable[[], None]) -> None:
        if self._thread is None:
            work()
        else:
            self._thread.submit(work)

    def _finish_all(self) -> None:
        if self._thread is not None:
            self._thread.submit(lambda: None).result()
        self._finish_stream()

    def _finish_stream(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()


_queues: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, BucketQueue]] = weakref.WeakKeyDictionary()


def queue_of(group: dist.ProcessGroup, device: torch.device) -> BucketQueue:
    """Models on one group share a queue, as they share its tags. Groups do not: ranks may take those in any order."""
    queues = _queues.setdefault(group, {})
    if device not in queues:
        queues[device] = BucketQueue(group, device)
    return queues[device]


def _buffer_or_raise(outcome: Future[Any]) -> Tensor:
    """DDP sees an error only if a callback raises it. What `set_exception` stores, it would take for the gradients."""
    value: Tensor | str = outcome.value()
    if isinstance(value, str):
        raise RuntimeError(f"the FP8 reduction of a bucket failed.\n{value}")
    return value
