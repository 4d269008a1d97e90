PYTHON ?= python3
BIN := .venv/bin
EXTRAS_demo := mpich
EXTRAS_dev := mpich,dev

.PHONY: demo test lint

demo: .venv/for-demo
	$(BIN)/shmbridge run examples/data/flights-3d.tns.gz --rank 16 --method gcp --loss poisson -n 2 -o model.npz

test: .venv/for-dev
	$(BIN)/pytest

lint: .venv/for-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/for-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS_$*)]"
	touch $@
