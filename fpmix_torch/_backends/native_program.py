"""Turns a recording into a program, of which each call is a few allocations and one native call."""

import array
import functools
import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fpmix_kernels.arrays import Shape
from fpmix_torch._backends import operators
from fpmix_torch._backends.native_recorder import Array, Recorder, Step
from fpmix_torch._backends.programs import Outline, Recordable

_SCRATCH_ALIGNMENT = 256


class Program:
    """`function(kernels, *arrays)` for tensors with these outlines. What it does not return is scratch."""

    def __init__(
        self, function: Recordable, outlines: Sequence[Outline | None], device: torch.device, groups: int | None
    ) -> None:
        recorder = Recorder(device, groups)
        inputs = [None if outline is None else recorder.new(*outline) for outline in outlines]
        results: list[Array | None] = function(recorder, *inputs)
        self.outlines: Sequence[Outline | None] = [None if x is None else (x.shape, x.dtype) for x in results]
        """Those of its results."""
        self._device, self._workspace = device, recorder.workspace

        # Where each array lies: a position in the list of a call's tensors, and an offset in that tensor.
        places = {x.number: (position, 0) for position, x in enumerate(inputs) if x is not None}
        self._allocations: list[Callable[[], Tensor]] = []
        for x in results:
            if x is not None and x.number not in places and x.number not in recorder.torch_steps:
                places[x.number] = len(inputs) + len(self._allocations), 0
                self._allocations.append(_allocation(x.shape, x.dtype, device, x.number in recorder.zeroed))
        scratch, size = len(inputs) + len(self._allocations), 0
        for x in recorder.arrays:
            if x.number not in places and x.number not in recorder.torch_steps:
                places[x.number] = scratch, size
                size += -(-math.prod(x.shape) * x.dtype.itemsize // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        if any(position == scratch for position, _ in places.values()):
            self._allocations.append(_allocation((size,), torch.uint8, device, False))
        self._torch_steps: list[tuple[Callable[..., Tensor], list[tuple[int, Shape]]]] = []
        for number, (step, operands) in recorder.torch_steps.items():
            places[number] = len(inputs) + len(self._allocations) + len(self._torch_steps), 0
            self._torch_steps.append((step, [(places[x.number][0], x.shape) for x in operands]))

        # A call's list of tensors ends in `None`. Two positions or more make a getter give a tuple.
        self._results = operator.itemgetter(*[-1 if x is None else places[x.number][0] for x in results], -1)
        in_use = sorted({places[x.number][0] for step in recorder.steps for x in step.arrays if x is not None})
        self._in_use = operator.itemgetter(*in_use) if in_use else lambda _: ()
        self._addresses = struct.Struct(f"{len(in_use)}Q")
        self._steps = array.array("q")
        for recorded in recorder.steps:
            found = [(-1, 0) if x is None else places[x.number] for x in recorded.arrays]
            self._steps.extend(_fields(recorded, [(in_use.index(i) if i >= 0 else i, at) for i, at in found]))
        self._header = struct.pack(
            "4q", self._steps.buffer_info()[0], len(recorder.steps), recorder.matrices, recorder.rows
        )

    def __call__(self, ends: Tensor | None, *inputs: Tensor | None) -> Sequence[Any]:
        """`ends` gives the row at which each group ends."""
        tensors: list[Any] = [*inputs, *map(operator.call, self._allocations), None]
        for step, operands in self._torch_steps:
            tensors.insert(-1, step(*[tensors[position].reshape(shape) for position, shape in operands]))
        arrays = [*map(Tensor.contiguous, self._in_use(tensors))]
        if ends is not None:
            # What is out of range stays so.
            ends = (ends if ends.dtype is torch.int32 else ends.clamp(-1, 2**31 - 1).int()).contiguous()
        addresses = self._addresses.pack(*map(Tensor.data_ptr, arrays))
        offsets = None if ends is None else ends.data_ptr()
        operators.run("run_program", self._device, self._header, addresses, offsets, workspace=self._workspace)
        return self._results(tensors)[:-1]


def _allocation(shape: Shape, dtype: torch.dtype, device: torch.device, is_zeroed: bool) -> Callable[[], Tensor]:
    if is_zeroed:
        return functools.partial(torch.zeros, shape, dtype=dtype, device=device)
    # It parses its arguments in half of `torch.empty`'s time.
    strides = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


def _fields(step: Step, places: list[tuple[int, int]]) -> list[int]:
    (values, *offsets), (a, b) = [offset for _, offset in places], step.sizes
    qtensors = *offsets[:2], *a, offsets[2], *offsets[3:5], *b, offsets[5]
    return [*step.head, values, *qtensors, *[position for position, _ in places]]
