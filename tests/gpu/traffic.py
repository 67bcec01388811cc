"""Counts the bytes that a compiled XLA program moves, and sorts its products and collectives by type."""

import collections
import dataclasses
import math
import re
from typing import NamedTuple

import ml_dtypes
import numpy as np

from fpmix_kernels import formats
from fpmix_kernels.backends.native import arguments, library

# These name a buffer, or part of one, and run nothing.
BOOKKEEPING = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "partition-id", "opt-barrier"}
COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self):
        bits = 8 if self.dtype == "pred" else int(re.search(r"\d+", self.dtype)[0])
        return bits * math.prod(self.shape) // 8


class Instruction(NamedTuple):
    opcode: str
    results: list[Array]
    operands: list[Array]
    attributes: str

    def attribute(self, name):
        found = re.search(rf'\b{name}="?%?([\w.$\-]+)', self.attributes)
        return found[1] if found else ""


@dataclasses.dataclass
class Traffic:
    bytes: int = 0
    """Read and written on one device, apart from the operands and results of products and collectives."""
    products: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    """How many there are of each operand type, such as "f8" or "bf16"."""
    gathered: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    """The bytes that all-gathers deliver, by type."""


def count(program):
    computations, fixed_workspace = _computations(program.as_text()), _fixed_workspace()
    traffic = Traffic()

    def add(name):
        for step in computations[name]:
            inner = [part.opcode for part in computations.get(step.attribute("calls"), [])]
            target = step.attribute("custom_call_target")
            if step.opcode in ("while", "conditional"):
                raise ValueError(f"the count does not know how often a {step.opcode} runs its body")
            elif step.opcode in ("call", "async-start"):
                add(step.attribute("to_apply") or step.attribute("calls"))
            elif step.opcode in ("all-gather", "all-gather-start"):
                for array in step.results[-len(step.operands) :]:
                    traffic.gathered[_kind(array)] += array.bytes
            elif step.opcode in BOOKKEEPING or step.opcode.startswith(COLLECTIVES) or step.opcode.endswith("-done"):
                continue
            elif "dot" in (step.opcode, *inner) or "matmul" in target or "gemm" in target:
                traffic.products[_kind(max(step.operands, key=lambda array: math.prod(array.shape)))] += 1
                if target.startswith("fpmix_"):
                    # Each byte that it pads, crops or lays out is read once and written once.
                    traffic.bytes += 2 * max(step.results[0].bytes - fixed_workspace, 0)
            else:
                traffic.bytes += sum(array.bytes for array in step.results + step.operands)
                if target.startswith("fpmix_quantize") and _reads_twice(step):
                    traffic.bytes += step.operands[0].bytes

    add("ENTRY")
    return traffic


def _fixed_workspace():
    """What a native product's workspace takes when there is nothing to pad."""
    smallest = arguments.described(formats.QTensor(np.zeros((16, 16), ml_dtypes.float8_e4m3fn), np.ones(()), None))
    return library.matmul_workspace("cuda", smallest, smallest, arguments.FLOATS["float32"])


def _reads_twice(cast):
    """A scale of a whole tensor, row or column needs a pass for the largest value, unless it is given."""
    return len(cast.operands) == 1 and re.search(r"tile = dense<(0|\[1, 0\])>", cast.attributes) is not None


def _kind(array):
    return "f8" if array.dtype.startswith("f8") else array.dtype


def _computations(hlo):
    """Each one's instructions by its name, which for the program's own is "ENTRY"."""
    computations, made = {}, {}
    for line in hlo.splitlines():
        if line.endswith("{") and not line.startswith(" "):
            steps = computations[line.split()[0].removeprefix("%")] = []
        elif found := re.match(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z\-]+)\((.*?)\)($|, .*)", line):
            name, types, opcode, operands, attributes = found.groups()
            made[name] = [
                Array(dtype, tuple(map(int, re.findall(r"\d+", sizes))))
                for dtype, sizes in re.findall(r"(pred|[a-z]+\d\w*)\[(.*?)\]", types)
            ]
            inputs = [array for operand in re.findall(r"%([\w.\-]+)", operands) for array in made[operand]]
            steps.append(Instruction(opcode, made[name], inputs, attributes))
    return computations
