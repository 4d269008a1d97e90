"""A variant's digest changes with all that its machine code depends on, and with nothing else."""

import importlib
import pkgutil
from types import ModuleType

import numpy as np
import pytest

import shmbridge.kernels.cpu
from shmbridge.kernels.runtime.compiler import Inlined, Kernel
from shmbridge.kernels.runtime.digest import UnknownValueError

EXTENSION = """
from numba.extending import intrinsic
from shmbridge.kernels.runtime.digest import this_modules_code

MODULE_CODE = this_modules_code()
REGISTERED = "fadd"

@intrinsic
def vector(context, x): ...
"""
HELPERS = """
import numba, numpy as np

FLOOR = 1e-10
TABLE = np.array([1.0, 2.0])
LIMIT = 7
UNUSED = 11

def inner(x, power=2):
    return inner(x - 1) if x > 5 else max(x, FLOOR) ** power + TABLE[0]

@numba.njit(fastmath={"contract"})
def outer(x):
    return inner(x)

def unrelated(x):
    return x + 13

def loss(threshold):
    return lambda x: min(x, threshold) + LIMIT / 17

inlined = loss(0.25)
"""
KERNEL = """
def kernel(x):
    return helpers.outer(x) * WIDTH + FUNCTION(x) + vector(x) + sum([OFFSET for _ in range(3)])

OFFSET = 19
"""


def digest(old="", new="", folder="here", signature=("float64",), **constants):
    """Return the digest of the kernel above, after replacing `old` by `new` in the three sources."""

    def load(name, source, **scope):
        module = ModuleType(__name__)  # a cached function's module must be one that can be imported
        vars(module).update(scope)
        exec(compile(source.replace(old, new), f"/{folder}/{name}.py", "exec"), vars(module))
        return module

    assert old in EXTENSION + HELPERS + KERNEL
    helpers = load("some_helpers", HELPERS)
    module = load("some_kernel", KERNEL, helpers=helpers, vector=load("an_extension", EXTENSION).vector)
    constants = {"WIDTH": 8, "FUNCTION": Inlined(helpers.inlined, "a name")} | constants
    return Kernel(module.kernel).digest(signature, constants)


CHANGES = {
    "the kernel": ("* WIDTH", "/ WIDTH"),
    "a global in a comprehension": ("OFFSET = 19", "OFFSET = 19.0"),
    "a helper's helper": ("max(x, FLOOR)", "min(x, FLOOR)"),
    "a helper's constant": ("1e-10", "1e-11"),
    "a helper's array": ("[1.0, 2.0]", "[1.0, 3.0]"),
    "a helper's default": ("power=2", "power=3"),
    "a jitted function's options": ('"contract"', '"reassoc"'),
    "an inlined function's code": ("/ 17", "/ 18"),
    "an inlined function's closure": ("0.25", "0.5"),
    "an inlined function's global": ("LIMIT = 7", "LIMIT = 8"),
    "any part of an intrinsic's module": ("fadd", "fsub"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_the_kernel_reaches_changes_its_digest(change):
    assert digest(*CHANGES[change]) != digest()


def test_constants_and_types_change_the_digest():
    assert len({digest(), digest(WIDTH=16), digest(WIDTH=np.int32(8)), digest(signature=("float32",))}) == 4


def test_other_code_comments_paths_and_unused_constants_do_not_change_the_digest():
    assert digest("x + 13", "x + 14") == digest()
    assert digest("UNUSED = 11", "UNUSED = 12") == digest()
    assert digest("def inner", "# A comment.\n\ndef inner") == digest()
    assert digest(folder="elsewhere") == digest()
    assert digest(UNUSED=True) == digest()


@pytest.mark.parametrize(
    "change", [("LIMIT = 7", "LIMIT = [7]"), ("MODULE_CODE =", "_ ="), ("UNUSED = 11", "__name__ = 'absent'")]
)
def test_what_cannot_be_described_has_no_digest(change):
    with pytest.raises(UnknownValueError):
        digest(*change)


def test_every_cpu_kernel_has_a_digest_of_its_own():
    package = shmbridge.kernels.cpu
    kernels = set()
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        values = vars(importlib.import_module(found.name)).values()
        kernels.update(value for value in values if isinstance(value, Kernel))
    assert len({kernel.digest((), {}) for kernel in kernels}) == len(kernels) > 20
