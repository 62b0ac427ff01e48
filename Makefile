PYTHON ?= python3
VENV ?= .venv
ENGINES ?= .venv-engines
FAULTS ?= 200
SEED ?= 0
MARKS ?= not slow
BIN := $(VENV)/bin

.PHONY: run test pytest test-slow test-engines chaos lint docs

## The quick start. Pass settings as in: make run ARGS="--set run.seed=1 --set run.dir=runs/second"
run: $(VENV)/.runtime
	$(BIN)/streamrl train quickstart $(ARGS)

test: $(VENV)/.development
	$(MAKE) --jobs 2 lint pytest

## The tests start many processes, so Python's bytecode is cached whatever the environment says.
pytest: $(VENV)/.development
	scripts/install-servers.sh
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m "$(MARKS)" $(ARGS)

## The tests that `make test` leaves out for their length.
test-slow:
	$(MAKE) pytest MARKS=slow

## Real vLLM and SGLang servers, on the CPU. The first run installs about 9 GB into ENGINES.
test-engines: $(VENV)/.development
	scripts/install-servers.sh
	scripts/install-cpu-engines.sh $(PYTHON) $(ENGINES)
	ENGINES=$(ENGINES) $(BIN)/pytest -s tests/engines/test_real_servers.py $(ARGS)

## Real processes on real NATS and PostgreSQL, under seeded faults. `make test-slow` runs a short version.
chaos: $(VENV)/.development
	scripts/install-servers.sh
	CHAOS_FAULTS=$(FAULTS) CHAOS_SEED=$(SEED) $(BIN)/pytest -s --timeout 3600 tests/test_chaos.py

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
