PYTHON ?= python3
VENV ?= .venv
PROMPT ?= The capital of France is
WORKERS ?= 2
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/pip install --no-compile

# Drivers from 580 on run CUDA 13. Without a driver there is no CUDA extra.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | \
	awk -F. 'NR == 1 && $$1 + 0 { print ($$1 >= 580 ? "cuda13" : "cuda12") }')

# Packages are installed without bytecode, so each process that a test starts would compile them again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint sanitize

run: $(VENV)/.run
	$(BIN)/cudarun generate "$(PROMPT)"

test: $(VENV)/.test
	OMP_NUM_THREADS=1 $(BIN)/pytest -n $(WORKERS) --dist worksteal $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(wildcard kernels/*/*.cu* tests/harness/*.h tests/harness/*.cpp)

# Unless launches block, the racecheck of CUDA 13.0 passes kernels that lack a barrier.
SANITIZER := compute-sanitizer --force-blocking-launches --report-api-errors no --error-exitcode 1
SANITIZED := $(BIN)/python -m pytest tests/kernels --ignore tests/kernels/test_compile.py $(ARGS)

# Needs a GPU, and compute-sanitizer; docs/contributing.md says which version.
sanitize: $(VENV)/.test
	$(SANITIZER) --tool memcheck $(SANITIZED)
	$(SANITIZER) --tool racecheck $(SANITIZED)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Each stamp records that a target's extras are installed. Few of their modules are ever imported, so
# compiling them all would only take time.
$(VENV)/.run: EXTRAS = $(CUDA)
$(VENV)/.test: EXTRAS = test $(CUDA)
$(VENV)/.lint: EXTRAS = dev notebook serve
$(VENV)/.run $(VENV)/.test $(VENV)/.lint: pyproject.toml | $(BIN)/pip
	$(INSTALL) --editable ".$(if $(EXTRAS),[$(shell echo $(EXTRAS) | tr ' ' ,)])"
	touch $@
