BIN := .venv/bin
# In order of preference: the version that .python-version names, the latest release, and the default python3.
PYTHON_VERSIONS := $(shell cat .python-version) 3.15 3
PRINT_EXECUTABLE := -c 'import sys; assert sys.version_info >= (3, 14); print(sys.executable)' 2>/dev/null
# The search runs outside the project, where a pyenv shim does not fail if .python-version names a missing version.
# PYENV_VERSION finds a version that pyenv has installed but not selected.
PYTHON ?= $(shell cd / && for version in $(PYTHON_VERSIONS); do \
	python$$version $(PRINT_EXECUTABLE) && break; \
	PYENV_VERSION=$$version python$$version $(PRINT_EXECUTABLE) && break; \
	done)

.PHONY: run test lint install

run: install
	$(BIN)/python train.py --config ibp.yaml

test: install
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/installed

.venv/pyvenv.cfg:
	"$(or $(PYTHON),$(error No Python >= 3.14 is on PATH. Install one, or run make PYTHON=/path/to/python))" -m venv .venv

.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python -m pip install --editable ".[dev]"
	touch $@
