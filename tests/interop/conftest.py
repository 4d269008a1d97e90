import fcntl
import os
import shutil
import subprocess

import numpy as np
import pytest
from helpers import ROOT, SHMBRIDGE, mpi_compiler

import shmbridge as sb

SANITIZE = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


@pytest.fixture(scope="session")
def tree(tmp_path_factory):
    """A copy of the examples, beside programs that are built with every warning and sanitizer on."""
    if not (shutil.which("cc") and shutil.which("c++")):
        pytest.skip("needs C and C++ compilers")
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "tree"  # one build serves every worker
    compilers = [mpi_compiler(name) for name in ("mpicc", "mpicxx")]
    settings = f"BUILD={root}/build", f"SANITIZE={' '.join(SANITIZE)}", f"MPICC={compilers[0]}"
    with root.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for folder in () if root.exists() else ("examples", "producers", "consumers"):
            shutil.copytree(ROOT / folder, root / folder)
        subprocess.run(["make", "-j2", "-C", ROOT, "examples", *settings, f"MPICXX={compilers[1]}"], check=True)
    return root


@pytest.fixture(scope="session")
def include():
    return "-I" + subprocess.check_output([*SHMBRIDGE, "include-dir"], text=True).strip()


def built(tree, name):
    program = tree / "build" / name
    strict = "-std=c11", "-pedantic", "-Wall", "-Wextra", "-Werror", "-g", *SANITIZE, f"-I{ROOT}/shmbridge/include"
    with program.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            subprocess.run(["cc", *strict, ROOT / f"tests/interop/{name}.c", "-o", program], check=True)
    return program


@pytest.fixture(scope="session")
def driver(tree):
    return built(tree, "driver")


@pytest.fixture(scope="session")
def pusher(tree):
    return built(tree, "pusher")


@pytest.fixture(scope="session")
def chapel(tree):
    if not shutil.which("chpl"):
        pytest.skip("chpl is not on PATH")
    subprocess.run(["flock", tree, "make", "-j2", "-C", ROOT, "chapel-examples", f"BUILD={tree}/build"], check=True)
    return tree / "build"


@pytest.fixture
def mpi_keeps_memory(monkeypatch):
    """MPI libraries do not free everything. The programs without MPI are checked for leaks."""
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0")


@pytest.fixture(scope="session")
def examples_guess():
    """The guess that the C and Chapel producers send."""

    def guess(shape, rank=16):
        columns = np.arange(1, rank + 1)
        return sb.Model(
            np.ones(rank), [1 + np.sin(np.outer(range(1, n + 1), columns) + k) for k, n in enumerate(shape)]
        )

    return guess


@pytest.fixture(scope="session")
def flights_fit(flights, examples_guess):
    return sb.decompose(flights, init=examples_guess(flights.shape), method="als", max_iters=20, tol=0).fit
