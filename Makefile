PYTHON ?= python3
VENV ?= .venv
# uv, where there is one, installs several times as fast as pip. `make UV=` takes pip.
UV ?= $(shell command -v uv)
INSTALL = $(if $(UV),$(UV) pip install --python $(VENV),$(VENV)/bin/python -m pip install --no-compile)
# The CUDA extra follows the driver: CUDA 13 needs version 580. Without a GPU, `CUDA=cuda13`
# installs the compiler that `tests/compiled` needs.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -Eom1 '^[0-9]+')
CUDA ?= $(if $(DRIVER),$(shell [ $(DRIVER) -ge 580 ] && echo cuda13 || echo cuda12))
comma := ,
EXTRAS := dev$(if $(CUDA),$(comma)$(CUDA))
READY := $(VENV)/.ready-$(CUDA)$(JAX)
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(min(os.cpu_count(), 8))')
PYTEST_FLAGS = -q -n $(WORKERS) --dist worksteal
ROUTES ?= tests/fusion tests/pallas tests/internals tests/compiled tests/test_explain.py \
	tests/test_intrinsics.py
# Named one by one, since collecting the whole suite takes longer than running these.
QUICK := tests/fusion/planning \
	$(addprefix tests/test_package.py::test_, \
		every_module_imports_as_the_architecture_page_says \
		private_jax_stands_in_one_place \
		the_exports_are_the_imported_names \
		a_docstring_describes_each_argument \
		importing_and_making_an_optimizer_start_no_back_end_and_load_no_gpu_module) \
	tests/transforms/test_bad_input.py::test_a_bad_argument_is_named \
	tests/transforms/matrix/test_muon.py::test_a_bad_argument_is_named \
	tests/pallas/multi_tensor/test_ops.py::test_every_operation_that_kernels_take_is_tested

.PHONY: setup demo test test-quick test-routes test-optax test-package lint check bench docs

setup: $(READY)

demo: $(READY)
	$(VENV)/bin/python examples/train_gpt.py $(ARGS)

test: $(READY)
	$(VENV)/bin/python -m pytest $(PYTEST_FLAGS) $(ARGS)

# In one process, since workers take longer to start than they would save.
test-quick: $(READY)
	$(VENV)/bin/python -m pytest -q $(QUICK) $(ARGS)

# What depends on JAX's internals. For one version: make test-routes JAX=0.12 VENV=.venv-0.12
test-routes: $(READY)
	$(VENV)/bin/python -m pytest $(PYTEST_FLAGS) $(ROUTES) $(ARGS)

test-optax: $(READY)
	$(VENV)/bin/python -m tests.optax_suite $(PYTEST_FLAGS) $(ARGS)

test-package:
	PYTHON='$(PYTHON)' UV='$(UV)' .ci/check-package

lint: $(READY)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

check: lint test

bench: $(READY)
	$(VENV)/bin/python -m jaxfused.bench $(ARGS)

# The site has the checkout's layout, so that a link works in both.
docs: $(READY)
	mkdir -p build/pages
	ln -sf $(addprefix ../../,README.md CHANGELOG.md docs examples notebooks jaxfused) build/pages/
	$(VENV)/bin/mkdocs build --strict
	$(VENV)/bin/python .ci/check_site.py build/site

$(READY): pyproject.toml constraints.txt
	$(if $(UV),$(UV) venv -q --seed --allow-existing --python $(PYTHON),$(PYTHON) -m venv) $(VENV)
	$(INSTALL) -q -c constraints.txt -e '.[$(EXTRAS)]' $(if $(JAX),'jax==$(JAX).*')
	touch $@
