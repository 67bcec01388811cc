"""`make gpu-check`: builds fpmix, tests it on a GPU, runs the benchmark, and writes one report.

It downloads nothing. The Python that runs it must have jax, flax, optax, torch, lazy-loader, pytest and
scikit-build-core. It installs fpmix into an environment of its own, which borrows those.
"""

import argparse
import contextlib
import os
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
HAS_A_GPU = "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'; print(torch.cuda.get_device_name())"
BUILD = """
import sys, zipfile
from scikit_build_core.build import build_wheel
folder, target, *settings = sys.argv[1:]
zipfile.ZipFile(f"{folder}/{build_wheel(folder, dict(x.split('=') for x in settings))}").extractall(target)
"""
SUITES = {
    "unscale": ["tests/on_jax/test_unscale.py", "tests/on_torch/test_unscale.py"],
    "scaling": ["tests/both/test_scaling_parity.py"],
    "casts": ["tests/both/test_fp8_casts.py"],
    "products": ["tests/both/test_fp8_products.py"],
    "Adam": ["tests/both/test_adam.py"],
    "streams, graphs and Inductor": ["tests/gpu/test_device.py"],
}
# On a CPU `make test` has run the suites in full, so a test or two of each shows that this script works.
ON_A_CPU = "finds_one_bad or resumes or a_scalar or rounded_once or changes_nothing or pallas_product"


class Result(NamedTuple):
    name: str
    verdict: str
    seconds: float
    output: str


def attempt(name, command, limit, environment):
    """Runs one step to its end or its limit in seconds, and never raises."""
    start = time.monotonic()
    if not shutil.which(command[0]):
        return Result(name, "not run", 0, f"{command[0]} is not on PATH.")
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        options = {
            "stdout": log,
            "stderr": log,
            "cwd": ROOT,
            "env": os.environ | environment,
            "start_new_session": True,
        }
        process = subprocess.Popen(list(map(str, command)), **options)
        try:
            verdict = "FAILED" if process.wait(limit) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "FAILED: out of time"
            # So that pytest reports what it has.
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(5)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        output = log.read()
        if verdict == "passed" and "x MISSED" in output:
            verdict = f"MISSED {output.count('x MISSED')} of its targets"
        print(f"{name}: {verdict}", flush=True)
        return Result(name, verdict, time.monotonic() - start, output[-30_000:])


def steps(device, folder):
    """Each step's result. On a GPU their limits add up to under ten minutes."""
    on_gpu = device == "cuda"
    venv.create(folder, symlinks=True)
    python, packages = folder / "bin" / "python", sysconfig.get_path("purelib", vars={"base": folder})
    Path(packages, "borrowed.pth").write_text("\n".join([*site.getsitepackages(), site.getusersitepackages()]))
    environment = {"FPMIX_TEST_DEVICE": device, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}

    def step(name, limit, *command, **more):
        return attempt(name, command, limit if on_gpu else 900, environment | more)

    setting = "cmake.define.CMAKE_CUDA_ARCHITECTURES=native" if on_gpu else "cmake.define.FPMIX_CUDA=OFF"
    yield step("build", 90, sys.executable, "-c", BUILD, folder, packages, setting)

    pytest = [python, "-m", "pytest", "-q", "-rfEs", "--tb=short", "-p", "no:cacheprovider"]
    # A driver's or a framework's own warnings must not fail a kernel. Ours still do.
    pytest += ["-W", "default", "-W", "error:fpmix is using", *([] if on_gpu else ["-k", ON_A_CPU])]
    jobs = {"doctor": [python, "-m", "fpmix", "doctor"]} | {name: [*pytest, *files] for name, files in SUITES.items()}
    launches = [python, "tests/gpu/every_kernel.py", device]
    for tool in ("memcheck", "racecheck") if on_gpu else ():
        watched = ["--tool", tool, "--error-exitcode=1", "--kernel-name", "kns=fpmix"]
        # Without torch's cache each tensor is an allocation of its own, whose end the tool knows.
        jobs[f"compute-sanitizer {tool}"] = ["compute-sanitizer", *watched, "env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]
        jobs[f"compute-sanitizer {tool}"] += launches
    jobs["every kernel"] = launches
    with ThreadPoolExecutor(len(jobs) if on_gpu else 2) as pool:
        yield from pool.map(lambda name: step(name, 340, *jobs[name]), jobs)
    yield step("benchmark", 140, python, "-m", "benchmarks.gpu", "--device", device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries the script on small sizes")
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-check.md")
    arguments = parser.parse_args()
    device = "a CPU, which says nothing of a GPU"
    if arguments.device == "cuda":
        found = subprocess.run([sys.executable, "-c", HAS_A_GPU], capture_output=True, text=True)
        if found.returncode:
            sys.exit(
                f"No GPU was found ({found.stderr.strip().splitlines()[-1]}). Set PYTHON to an interpreter whose torch "
                'and jax have CUDA, or try this script with ARGS="--device cpu".'
            )
        device = found.stdout.strip()

    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        results = list(steps(arguments.device, Path(folder)))
    lines = [f"# gpu-check on {device}", "", "| Step | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {r.name} | {r.verdict} | {r.seconds:.0f} |" for r in results]
    lines += [f"\n## {r.name}\n\n```\n{r.output.strip()}\n```" for r in results]
    arguments.report.write_text("\n".join(lines) + "\n")
    unfinished = [f"{r.name} ({r.verdict})" for r in results if r.verdict != "passed"]
    print(f"The report is in {arguments.report}.")
    sys.exit(f"Not passed: {', '.join(unfinished)}." if unfinished else 0)


if __name__ == "__main__":
    main()
