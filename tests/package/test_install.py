"""Each way to install gives a package that works outside the checkout."""

import shutil
import site
import sys
import zipfile

import pytest

from support import ROOT, python, run

USE = "import fpmix, jax; [print(fpmix.ops.unscale(jax.numpy.float32(8), 2.0)[0], fpmix.__file__) for _ in 'ab']"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a git repository of its own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("fpmix", "fpmix_torch", "kernels"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *command, cwd=folder)
    return folder


def install(source, target, **environment):
    """Returns a function that runs Python on that installation."""
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-cache-dir"
    run(*pip, "--target", target, source, **environment)
    # With -S, the hook of the editable install is not loaded.
    path = ":".join([str(target), *site.getsitepackages()])
    return lambda *arguments: run(sys.executable, "-S", *arguments, cwd=target.parent, PYTHONPATH=path).stdout


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist(repository, tmp_path):
    """With the settings of `make wheel`, but for one GPU, and with the machine's own nvcc if it has one."""
    settings = "-Ccmake.define.CMAKE_CUDA_ARCHITECTURES=90-real", "-Ccmake.define.FPMIX_STATIC_CXX=ON"
    build = sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check"
    log = run(*build, *settings, "-o", tmp_path, repository).stdout
    (wheel,) = tmp_path.glob("*.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {"fpmix/py.typed", "fpmix_torch/py.typed", "fpmix/__init__.pyi"} <= names
    assert {"fpmix_core/py.typed", "fpmix_kernels/py.typed"} <= names
    assert ("fpmix_kernels/libfpmix_cuda.so" in names) == ("CUDA kernels are built with" in log)
    installed = install(wheel, tmp_path / "site")
    libraries = (tmp_path / "site" / "fpmix_kernels").glob("*.so")
    needed = run("readelf", "--dynamic", *libraries).stdout
    assert "libc.so" in needed and "libstdc++" not in needed and "libcuda" not in needed
    assert f"4.0 {tmp_path}" in installed("-c", USE)
    report = installed("-m", "fpmix", "doctor")
    assert report.count("native on cpu") == report.count("passed") == 2


@pytest.mark.slow
def test_a_git_url_without_a_compiler(repository, tmp_path):
    installed = install(f"git+file://{repository}", tmp_path / "site", CXX="no-such-compiler")
    output = installed("-c", USE)
    assert output.count(f"4.0 {tmp_path}") == 2 and output.count("without a C++ compiler") == 1
    report = installed("-m", "fpmix", "doctor")
    assert report.count("portable on cpu") == report.count("passed") == 2


@pytest.mark.slow
def test_neither_front_end_loads_the_other_framework():
    assert python("import sys, fpmix_torch; print('jax' in sys.modules)").split()[-1] == "False"
    everything = "import sys, fpmix; [getattr(fpmix, n) for n in fpmix.__all__]; print('torch' in sys.modules)"
    assert python(everything).split()[-1] == "False"
