"""The script behind `make gpu-check`. `.ci/run` runs all of it, on the CPU."""

import runpy
import shutil
import sys
import time

import pytest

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


def test_the_build_and_any_one_step_fit_in_ten_minutes():
    script = runpy.run_path(SCRIPT)
    limits = script["LIMITS"]
    assert limits["build"] + max(limits[step] for step in script["STEPS"]) <= script["WHOLE_RUN"] < 600


@pytest.mark.parametrize(
    ("words", "seconds_left", "expected"),
    [
        (["eager", "--profile", "kernels"], 500, [("build", "passed"), ("eager", "passed"), ("kernels", "passed")]),
        (["jax"], 30, [("build", "passed"), ("jax", "not run: no time left")]),
    ],
)
def test_the_chosen_steps_run_while_there_is_time(words, seconds_left, expected, tmp_path):
    script, commands = runpy.run_path(SCRIPT), {}

    def attempt(name, command, limit, environment):
        assert limit <= seconds_left
        commands[name] = command
        return script["Result"](name, "passed", 0, "")

    results_of = script["results_of"]
    results_of.__globals__["attempt"] = attempt
    results = results_of(script["parse_arguments"](words), tmp_path, time.monotonic() + seconds_left)
    assert [result[:2] for result in results] == expected
    assert [name for name, command in commands.items() if "--profile" in command] == ["eager"] * ("eager" in words)


@pytest.mark.parametrize("python", [sys.executable, "/usr/bin/python3"])
def test_its_environment_imports_from_the_folder_that_it_installs_into(python, tmp_path):
    if not shutil.which(python) or run(python, "-c", "import tomllib", check=False).returncode:
        pytest.skip("needs the system's Python to be 3.11 or later")
    code = f"import pathlib, runpy; print(*runpy.run_path('{SCRIPT}')['make_environment'](pathlib.Path('{tmp_path}')))"
    made, packages = run(python, "-c", code).stdout.split()
    assert packages in run(made, "-c", "import sys; print(*sys.path)").stdout.split()
