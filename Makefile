PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/with-mpich
	$(BIN)/shmbridge run examples/data/flights-3d.tns.gz --rank 16 --method gcp --loss poisson -n 2 -o model.npz

test: .venv/with-dev
	$(BIN)/pytest

lint: .venv/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[mpich,$*]"
	touch $@
