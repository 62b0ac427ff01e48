PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test lint docs

## The quick start. Pass settings as in: make run ARGS="--set run.seed=1 --set run.dir=runs/second"
run: $(VENV)/.runtime
	$(BIN)/streamrl train quickstart $(ARGS)

test: lint
	scripts/install-servers.sh
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.runtime
	$(BIN)/python scripts/config_reference.py > docs/configuration.md

$(VENV)/.runtime: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	scripts/install-torch.sh $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.development: $(VENV)/.runtime
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
