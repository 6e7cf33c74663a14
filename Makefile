# A version or the path of an interpreter. uv finds it, or downloads it.
PYTHON ?= $(shell cat .python-version)
VENV ?= .venv
XLA_PYTHON ?= 3.13
XLA_VENV ?= .venv-xla
CUDA_VENV ?= .venv-cuda
BIN = $(VENV)/bin
LOCAL_UV = .uv/bin/uv
UV := $(shell uv --version >/dev/null 2>&1 && echo uv || echo $(LOCAL_UV))
# uv compiles no bytecode by default. Under PYTHONDONTWRITEBYTECODE, every process would then do so.
INSTALL = $(UV) pip install --quiet --upgrade --compile-bytecode --python $(BIN)/python --editable
PRINT_VERSION = -c "import sys; print(sys.version_info[:2])"
BACKEND = $(or $(KERAS_BACKEND),jax)
PYTEST = $(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

.PHONY: benchmark-accelerator demo demo-preset test verify lint test-jax test-torch verify-jax verify-torch FORCE

demo: $(VENV)/installed-$(BACKEND)
	$(BIN)/keras-nanochat demo
	@echo "Run 'source $(BIN)/activate' to have the keras-nanochat command."

demo-preset: $(VENV)/installed-$(BACKEND)
	run=$$(mktemp -d) && $(BIN)/keras-nanochat demo --out $$run --json \
		&& rm $$run/model/training.json && cp -R $$run/model/. presets/nanochat_demo && rm -r $$run

test: lint test-jax test-torch

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-jax: $(VENV)/installed
	KERAS_BACKEND=jax $(PYTEST)

test-torch: $(VENV)/installed
	KERAS_BACKEND=torch $(PYTEST) -m "not verify and not one_backend"

# UPSTREAM is a checkout of karpathy/nanochat. For a CPU, add BENCHMARK_FLAGS=--tiny.
benchmark-accelerator: $(VENV)/installed
	$(BIN)/python benchmarks/accelerator.py $(UPSTREAM) --out accelerator.json $(BENCHMARK_FLAGS)

verify: verify-jax verify-torch

verify-jax verify-torch: export TORCH_XLA_PYTHON = $(abspath $(XLA_VENV))/bin/python
verify-jax: export JAX_CUDA_PYTHON = $(abspath $(CUDA_VENV))/bin/python
verify-jax: $(VENV)/installed-verify $(XLA_VENV)/installed $(CUDA_VENV)/installed
	KERAS_BACKEND=jax $(PYTEST) -m verify -rP

verify-torch: $(VENV)/installed-verify $(XLA_VENV)/installed
	KERAS_BACKEND=torch $(PYTEST) -m "verify and not one_backend"

$(VENV)/installed: pyproject.toml $(VENV)/pyvenv.cfg
	$(INSTALL) ".[dev,torch]"
	touch $@ $@-jax $@-torch

$(VENV)/installed-verify: $(VENV)/installed
	$(INSTALL) ".[verify,torch]"
	touch $@

$(VENV)/installed-%: pyproject.toml $(VENV)/pyvenv.cfg
	@echo "Installing into $(VENV), which takes a few minutes."
	$(INSTALL) ".$(if $(filter torch,$*),[torch])"
	touch $@

# torch_xla needs torch 2.9 and Python 3.13 or earlier, so it has its own environment.
$(XLA_VENV)/installed: pyproject.toml | $(filter $(LOCAL_UV),$(UV))
	$(UV) venv --clear --python "$(XLA_PYTHON)" $(XLA_VENV)
	$(UV) pip install --quiet --compile-bytecode --python $(XLA_VENV)/bin/python -e ".[xla]" pytest
	touch $@

# XLA's GPU compiler needs no GPU. Its plugin has its own environment, since JAX would try to load it.
$(CUDA_VENV)/installed: pyproject.toml | $(filter $(LOCAL_UV),$(UV))
	$(UV) venv --clear --python "$(PYTHON)" $(CUDA_VENV)
	$(UV) pip install --quiet --compile-bytecode --python $(CUDA_VENV)/bin/python -e ".[cuda]"
	touch $@

# Checked on every run. A missing or broken environment, or one of another Python, is recreated.
$(VENV)/pyvenv.cfg: FORCE | $(filter $(LOCAL_UV),$(UV))
	@expected=$$($(UV) run --quiet --no-project --python "$(PYTHON)" python $(PRINT_VERSION)) \
		&& if [ "$$($(BIN)/python $(PRINT_VERSION) 2>/dev/null)" != "$$expected" ]; then \
			$(UV) venv --clear --seed --python "$(PYTHON)" $(VENV); \
		fi

# Outside the checkout, pyenv's python3 does not depend on .python-version being installed.
$(LOCAL_UV):
	@echo "Installing uv into .uv."
	cd / && export PIP_ROOT_USER_ACTION=ignore \
		&& { python3 -m pip install --quiet --upgrade --target "$(CURDIR)/.uv" uv \
		|| { python3 -m venv "$(CURDIR)/.uv" && "$(CURDIR)/.uv/bin/pip" install --quiet uv; }; }
