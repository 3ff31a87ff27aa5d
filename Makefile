PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
CORE := api checks compatibility engine graph

.PHONY: lab test pytest test-quick test-stand-in test-gpu lint docs bench

lab: $(READY)
	$(BIN)/workbench lab notebooks $(LAB_OPTIONS)

test: lint docs pytest test-stand-in

pytest: $(READY) .venv/.compilers
	$(PYTEST)

test-quick: $(READY)
	$(PYTEST) -m 'not slow' $(addprefix tests/,$(CORE))

# A stand-in changes torch for good, so each has a process of its own.
test-stand-in: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -p tests.stand_in.cuda tests/gpu
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -p tests.stand_in.no_float64 tests/gpu/test_no_float64.py

# Builds nothing, so that it works on a GPU box with torch, pandas, cloudpickle, transformers and pytest.
test-gpu:
	$(PYTHON) -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch finds no GPU here: use make test")'
	$(PYTHON) -m pytest tests/gpu
	$(PYTHON) -m benchmarks.engine --device cuda

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/python -m mkdocs build --strict

bench: $(READY)
	$(BIN)/python -m benchmarks.engine

# Their own dependencies pin an old NumPy or need a GPU. Without a build, their tests are skipped.
.venv/.compilers: $(READY)
	-$(BIN)/pip install --no-deps tosa-tools==2026.5.0
	-$(BIN)/pip install --no-deps --upgrade --target .venv/torch-tensorrt torch-tensorrt==2.14.0
	touch $@

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or newer is needed: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install $(PIP_OPTIONS) -c constraints.txt -e '.[dev]'
	touch $@
