"""The script behind `make gpu-check`. `.ci/run` runs all of it, on the CPU."""

import runpy
import sys

from support import ROOT, run

SCRIPT = ROOT / "tests" / "gpu" / "check.py"


def test_with_no_gpu_it_says_so_and_fails():
    done = run(sys.executable, SCRIPT, check=False, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "No GPU was found" in done.stdout


def test_a_step_that_goes_wrong_is_reported_and_not_raised():
    attempt = runpy.run_path(SCRIPT)["attempt"]
    commands = ["true"], ["sh", "-c", "echo why; exit 3"], ["sleep", "60"], ["no-such-program"], ["echo", "2x MISSED"]
    results = [attempt("step", command, 2, {}) for command in commands]
    assert [r.verdict for r in results] == [
        "passed",
        "FAILED",
        "FAILED: out of time",
        "not run",
        "MISSED 1 of its targets",
    ]
    assert results[1].output == "why\n"
