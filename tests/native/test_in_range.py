"""in_range.cuh must compile to the very operations that nvcc gives for sqrtf and division."""

import re
import shutil

import pytest

from support import ROOT, run

SOURCE = """
#include "in_range.cuh"
#define KERNEL(name, value) extern "C" __global__ void name(float* p) { const float x = p[0], y = p[1]; p[2] = value; }
KERNEL(our_root, fpmix::root_in_range(x))
KERNEL(their_root, sqrtf(x))
KERNEL(our_quotient, fpmix::quotient_in_range(x, y))
KERNEL(their_quotient, x / y)
"""


def formula(listing):
    """What a kernel stores if it skips its subroutine, as an expression of its loads."""
    values, skipping = {"RZ": "0"}, None

    def value(operand):
        operand = operand.removesuffix(".reuse")
        return f"-{value(operand[1:])}" if operand.startswith("-") else values.get(operand, operand)

    for address, operation, rest in re.findall(r"/\*(\w+)\*/ +(?:@!?P\d )?([\w.]+) *([^;]*);", listing):
        target, *operands = (x.strip() for x in rest.split(","))
        name = operation.removesuffix(".FTZ")
        if skipping is not None and int(address, 16) < skipping:
            continue
        if name == "BRA":
            skipping = int(rest.split(",")[-1], 16)
        elif name.startswith("STG"):
            return value(operands[-1])
        elif name.startswith("LDG"):
            values[target] = "y" if "+0x4" in rest else "x"
        elif name in ("MOV", "IMAD.MOV.U32"):
            values[target] = value(operands[-1])
        elif name in ("FMUL", "FFMA"):
            factors, addend = [value(x) for x in operands[:2]], [value(x) for x in operands[2:]]
            sign = "-" * (sum(x.startswith("-") for x in factors) % 2)
            values[target] = (
                f"({sign}{'*'.join(sorted(x.lstrip('-') for x in factors))}{''.join('+' + x for x in addend)})"
            )
        else:
            values[target] = f"{name}({','.join(map(value, operands))})"
    raise AssertionError("the kernel stores nothing")


@pytest.mark.skipif(not all(map(shutil.which, ("nvcc", "cuobjdump", "nvdisasm"))), reason="needs CUDA's tools")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_the_sequences_are_nvccs_own(architecture, tmp_path):
    if architecture not in run("nvcc", "--list-gpu-code").stdout.split():
        pytest.skip(f"this nvcc has no {architecture}")
    source, binary = tmp_path / "both.cu", tmp_path / "both.cubin"
    source.write_text(SOURCE)
    includes = [f"-I{ROOT / 'kernels' / folder}" for folder in ("include", "cuda")]
    run(
        "nvcc",
        "-cubin",
        f"-arch={architecture}",
        "-std=c++17",
        "-ftz=true",
        "-fmad=false",
        *includes,
        source,
        "-o",
        binary,
    )
    listings = run("cuobjdump", "-sass", binary).stdout.split("Function : ")[1:]
    formulas = {listing.split()[0]: formula(listing) for listing in listings}
    assert formulas["our_root"] == formulas["their_root"] and "MUFU.RSQ(x)" in formulas["our_root"]
    assert formulas["our_quotient"] == formulas["their_quotient"] and "MUFU.RCP(y)" in formulas["our_quotient"]
