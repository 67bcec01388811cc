PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
KERNELS := $(shell find kernels -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh' -o -name CMakeLists.txt -o -name fpmix_build.py)

.PHONY: demo test lint bench wheel test-newest-jax gpu-check gpu-static

demo: $(VENV)/.built  ## Train a small transformer in both frameworks. ARGS="--text FILE" uses your text.
	$(BIN)/python -m examples.demo $(ARGS)

test: $(VENV)/.built
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: $(VENV)/.built
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.peers  ## ARGS names the suites to run; the default is all the timed ones.
	$(BIN)/python -m benchmarks $(ARGS)

wheel:  ## One manylinux wheel in dist/, with the kernels for every CPU and GPU. It needs g++, but no CUDA toolkit.
	$(PYTHON) -m venv .venv-wheel
	.venv-wheel/bin/pip install --quiet --disable-pip-version-check --constraint constraints.txt auditwheel build patchelf
	rm -rf build/wheel
	FPMIX_CUDA=pypi .venv-wheel/bin/python -m build --outdir build/wheel -C cmake.define.FPMIX_STATIC_CXX=ON $(ARGS)
	PATH="$(CURDIR)/.venv-wheel/bin:$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

test-newest-jax:  ## PYTHON must be 3.12 or later. A test of every kernel runs on the native one alone.
	$(PYTHON) -m venv --clear .venv-newest
	FPMIX_CUDA=0 .venv-newest/bin/pip install --quiet --disable-pip-version-check '.[test]'
	.venv-newest/bin/python -c "import jax; print('jax', jax.__version__)"
	FPMIX_TEST_DEVICE=cpu .venv-newest/bin/pytest -o pythonpath=tests -p no:cacheprovider tests/on_jax

gpu-check:  ## Offline. PYTHON must have torch and jax with CUDA. ARGS names the steps; "--device cpu" tries them without.
	$(PYTHON) tests/gpu/check.py $(ARGS)

gpu-static:  ## Needs nvcc and a PYTHON of 3.12 or later, but no GPU. It downloads about 1 GB.
	$(PYTHON) -m venv .venv-static
	.venv-static/bin/pip install --quiet --disable-pip-version-check --requirement tests/gpu/static-requirements.txt '.[test]'
	.venv-static/bin/pytest tests/gpu/static_checks.py tests/gpu/static_speed.py $(ARGS)

$(VENV)/.tools: constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) scikit-build-core jaxlib
	touch $@

$(VENV)/.built: $(VENV)/.tools pyproject.toml $(KERNELS)
	$(BIN)/python kernels/building/fpmix_build.py > $(VENV)/compiler.txt
	$(INSTALL) scikit-build-core --requirement $(VENV)/compiler.txt
	$(INSTALL) --no-build-isolation --config-settings build-dir=build/dev --editable '.[dev]'
	touch $@

$(VENV)/.peers: $(VENV)/.built
	$(INSTALL) --no-build-isolation --config-settings build-dir=build/dev --editable '.[bench]'
	touch $@
