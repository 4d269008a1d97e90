PYTHON ?= python3
GPU_PYTHON ?= $(PYTHON)
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --dist worksteal
EXTRAS_demo := mpich
EXTRAS_dev := mpich,dev

BUILD ?= build
MPICC ?= $(BIN)/mpicc
MPICXX ?= $(BIN)/mpicxx
CHPL ?= chpl
FORTRAN ?= gfortran
STRICT := -O2 -g -Wall -Wextra -Werror -Ishmbridge/include $(SANITIZE)
HEADERS := $(wildcard shmbridge/include/*.h shmbridge/include/shmbridge/*.h)

.PHONY: demo test test-quality test-system test-slow gpu-kernels lint examples fortran-examples chapel-examples

demo: .venv/for-demo
	$(BIN)/shmbridge run examples/data/flights-3d.tns.gz --rank 16 --loss poisson -n 2 -o model.npz

test: .venv/for-dev
	$(PYTEST) -m "not system and not quality"

test-quality: .venv/for-dev
	$(PYTEST) -m "quality and not system"

test-system: .venv/for-dev
	$(PYTEST) -m system

# Both together end sooner than one after the other, since the long fits use the cores while the programs wait.
test-slow: .venv/for-dev
	$(PYTEST) -m "quality or system"

# Compiles the GPU's kernels without a GPU. The compiler replaces Numba's simulator, so it gets its own environment.
gpu-kernels: .venv/gpu/installed
	PYTHONPATH=tests .venv/gpu/bin/python tests/gpu/compile_kernels.py

.venv/gpu/installed: pyproject.toml
	$(GPU_PYTHON) -m venv --clear .venv/gpu
	.venv/gpu/bin/pip install --quiet --editable ".[gpu-compiler]" pytest
	touch $@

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

# The programs in other languages, which the job files in examples/ run.
examples: $(addprefix $(BUILD)/,c-producer c-dense-producer c-mpi-producer cpp-consumer gray-scott flights-3d.tns)
fortran-examples: $(BUILD)/gray-scott-fortran
chapel-examples: $(addprefix $(BUILD)/,chapel-frostt chapel-sparse chapel-fill chapel-dense chapel-stream flights-3d.tns)

$(BIN)/mpicc $(BIN)/mpicxx:
	$(MAKE) .venv/for-demo

$(BUILD):
	mkdir -p $@

$(BUILD)/%.tns: examples/data/%.tns.gz | $(BUILD)
	gzip -dc $< >$@

$(BUILD)/c-producer: producers/c/producer.c producers/c/*.h $(HEADERS) | $(BUILD)
	$(CC) -std=c11 $(STRICT) $< -o $@ -lm

$(BUILD)/c-dense-producer: producers/c/dense_producer.c $(HEADERS) | $(BUILD)
	$(CC) -std=c11 $(STRICT) $< -o $@ -lm

$(BUILD)/c-mpi-producer: producers/c/mpi_producer.c producers/c/*.h $(HEADERS) | $(BUILD) $(filter $(BIN)/%,$(MPICC))
	$(MPICC) -std=c11 $(STRICT) $< -o $@ -lm

$(BUILD)/cpp-consumer: consumers/cpp/consumer.cpp consumers/cpp/*.hpp $(HEADERS) | $(BUILD) $(filter $(BIN)/%,$(MPICXX))
	$(MPICXX) -std=c++17 $(STRICT) -DOMPI_SKIP_MPICXX $< -o $@

$(BUILD)/gray-scott: examples/gray-scott/gray_scott.c examples/gray-scott/physics.h $(HEADERS) | $(BUILD) $(filter $(BIN)/%,$(MPICC))
	$(MPICC) -std=c11 $(STRICT) $(if $(SANITIZE),,-O3) $< -o $@

$(BUILD)/shmbridge_fortran.o: shmbridge/include/shmbridge_fortran.c $(HEADERS) | $(BUILD)
	$(CC) -std=c11 $(STRICT) -c $< -o $@

$(BUILD)/gray-scott-fortran: shmbridge/include/shmbridge.f90 examples/gray-scott/gray_scott.f90 $(BUILD)/shmbridge_fortran.o
	$(FORTRAN) -std=f2018 -O2 -g -Wall $(SANITIZE) -J$(BUILD) $^ -o $@

$(BUILD)/chapel-%: producers/chapel/%Example.chpl producers/chapel/*.* producers/c/frostt.h $(HEADERS) | $(BUILD)
	MAKEFLAGS= $(CHPL) $< -o $@ -Ishmbridge/include -Iproducers/c -Iproducers/chapel \
	  -M producers/chapel/compat-$(if $(findstring version 1.,$(shell $(CHPL) --version)),1.25,2)
