"""Runs the product for AVX512-BF16, and the choice of it, over the emulation in bf16/."""

import pytest

from builds import build
from fpmix_kernels.backends.native import library
from support import run

pytestmark = pytest.mark.skipif("avx2" not in library.supported_isas(), reason="the emulation needs AVX2")


@pytest.fixture(scope="module")
def program():
    return build("bf16", "bf16_test", flags="-Og") / "bf16_test"


def choices(program, processor):
    """The instruction sets after AVX2, and the default."""
    supported, default = run(program, PROCESSOR=processor).stdout.splitlines()
    return supported.split()[2:], default


def test_pairs_give_the_bits_of_a_plain_sum(program):
    assert "tests passed" in run(program, "avx512bf16", PROCESSOR="amd").stdout


def test_pairs_are_the_default_only_where_they_are_faster(program):
    assert choices(program, "amd") == (["avx512", "avx512bf16"], "avx512bf16")
    assert choices(program, "intel") == (["avx512bf16", "avx512"], "avx512")


@pytest.mark.parametrize(
    "processor", ["without bf16", "lower first", "rounding once", "keeping subnormals", "saturating", "losing NaNs"]
)
def test_a_processor_that_would_give_other_bits_is_not_offered_pairs(program, processor):
    assert choices(program, processor) == (["avx512"], "avx512")
