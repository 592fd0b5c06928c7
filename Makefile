# Each target first makes .venv and installs what it needs there. FLAGS go to the target's last command.
PYTHON ?= python3
BIN := .venv/bin
CODE := retention_trainer tests scripts recipes notebooks

.PHONY: quickstart test test-gpu test-axolotl

quickstart: .venv/installed-package
	@$(BIN)/python -m scripts.quickstart $(FLAGS)

test: .venv/installed
	$(BIN)/ruff check $(CODE)
	$(BIN)/ruff format --check $(CODE) docs *.md
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(FLAGS)

# With GPU_PYTHON=python3, it uses that Python as it is, and needs no network.
test-gpu: $(if $(GPU_PYTHON),,.venv/installed)
	$(or $(GPU_PYTHON),$(BIN)/python) -c 'import torch; print(torch.cuda.get_device_name(), "x", torch.cuda.device_count())'
	$(or $(GPU_PYTHON),$(BIN)/python) -m pytest -m gpu -rs --numprocesses 4
	$(or $(GPU_PYTHON),$(BIN)/python) -m scripts.cost.speed --device cuda $(FLAGS)

# axolotl pins its libraries, so AXOLOTL_PYTHON is a Python of its own, with axolotl, pytest, hypothesis and this package.
test-axolotl:
	$(or $(AXOLOTL_PYTHON),$(PYTHON)) -c 'import axolotl'
	$(or $(AXOLOTL_PYTHON),$(PYTHON)) -m pytest tests/integrations/test_axolotl.py $(FLAGS)

# torch goes first, at the version that the tests and the published figures use.
.venv/installed-package: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed: .venv/installed-package
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
