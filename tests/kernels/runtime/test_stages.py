"""Kernels mean what Python means, though they skip most of Numba's stages."""

import sys

import numba
import numpy as np
import pytest

from shmbridge.kernels.runtime.compiler import Kernel, constant, helper

DOUBLES: bool = constant()


@Kernel
def last_positive(numbers):
    for number in numbers:
        if number > 0:
            found = number
    return 2 * found if DOUBLES else found


@Kernel
def shift(numbers):
    numbers[1:] = numbers[:-1]


@Kernel
def tail(numbers):
    return numbers[1:]


@helper
def add_and_take_away(a, b):
    return (a + b) - b


@numba.njit(fastmath={"reassoc", "nsz"})
def without_rounding(a, b):
    return add_and_take_away(a, b)


@Kernel
def with_rounding(a, b):
    return add_and_take_away(a, b)


@pytest.mark.parametrize(("doubles", "expected"), [(False, 3), (True, 6)])
def test_a_variable_that_is_assigned_in_only_one_branch(doubles, expected):
    assert last_positive(np.array([1, 3, -1]), DOUBLES=doubles) == expected


def test_an_array_is_assigned_to_a_slice_that_it_overlaps():
    numbers = np.arange(4)
    shift(numbers)
    assert numbers.tolist() == [0, 0, 1, 2]


def test_a_slice_is_returned():
    assert tail(np.arange(3)).tolist() == [1, 2]


def test_a_helper_does_not_keep_the_fastmath_of_its_first_caller(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert without_rounding(1.0, 1e20) == 1
    assert with_rounding(1.0, 1e20) == 0


def test_an_array_outlives_the_views_of_its_rows(processes, tmp_path):
    script = """if True:
        import numpy as np
        from shmbridge.kernels.cpu.basics.rows import lane_sum, rows
        from shmbridge.kernels.runtime.compiler import Kernel

        @Kernel
        def sum_of_last_row(size):
            view = rows(np.ones(4 * size), 4, 4, 0)
            return lane_sum(view[size - 1])

        print(sum_of_last_row(1000))"""
    (tmp_path / "script.py").write_text(script)
    env = {"MALLOC_PERTURB_": "165", "NUMBA_CACHE_DIR": str(tmp_path)}  # glibc then overwrites what is freed
    assert processes.run(sys.executable, str(tmp_path / "script.py"), env=env).stdout == "4.0\n"
