"""Identify a function by all that its machine code depends on.

A digest covers the function's bytecode, and the values of the defaults, closure variables and globals that it uses.
Functions among those values are covered in the same way, to any depth. So an edit recompiles only the kernels that
reach the edited function or constant. Everything is read from memory and nothing from disk, so a digest describes the
code that this process runs, even if the package has been upgraded since it was imported.

A module that extends Numba also shapes code in ways that no global shows, such as by defining ``+`` for a new type.
Such a module sets ``MODULE_CODE = this_modules_code()``, and all of it counts for a kernel that uses its intrinsics.
"""

import functools
import hashlib
import sys
from collections.abc import Mapping
from types import BuiltinFunctionType, CodeType, EllipsisType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic

_PLAIN_TYPES = (NoneType, EllipsisType, bool, int, float, complex, str, bytes)  # their `repr` is exact
_LIBRARIES = sys.stdlib_module_names | {"numpy", "numba"}  # Numba has its own code for these, so a name is enough


class UnknownValueError(Exception):
    """A function uses a value whose effect on the machine code cannot be described, so it must not be cached."""


def this_modules_code() -> CodeType:
    """Return the code object of the module that is being imported. Call this at the top level of that module."""
    return sys._getframe(1).f_code


def digest_of(*values: Any) -> str:
    """Return 20 hexadecimal digits that are equal in any process and checkout for values that compile alike."""
    return hashlib.sha256(_Describer().describe(values).encode()).hexdigest()[:20]


class _Describer:
    """A describer turns values into text. It spells out each function once, which also ends any recursion."""

    def __init__(self) -> None:
        self._numbers: dict[FunctionType, int] = {}  # of the functions met so far

    def describe(self, value: Any) -> str:
        if type(value) in _PLAIN_TYPES:
            return repr(value)
        if type(value) is object:
            return "a constant that is not set"
        if isinstance(value, tuple):
            fields = getattr(value, "_fields", "")
            return f"{fields}({', '.join(map(self.describe, value))})"
        if isinstance(value, set | frozenset):
            return f"set{sorted(map(self.describe, value))}"
        if isinstance(value, dict):
            return f"dict{self.describe(tuple(sorted(value.items())))}"
        if isinstance(value, np.generic | np.ndarray):
            return f"{value.dtype} {value.shape} {value.strides} {value.tobytes().hex()}"
        if isinstance(value, CodeType):
            return _code_digest(value)
        if isinstance(value, Dispatcher):
            return f"jitted{self.describe((value.py_func, value.targetoptions))}"
        if isinstance(value, _Intrinsic):
            return self._describe_intrinsic(value)
        if name := _name_in_library(value):
            return name
        if isinstance(value, FunctionType):
            return self._describe_function(value)
        raise UnknownValueError(repr(value))

    def _describe_function(self, function: FunctionType) -> str:
        if function in self._numbers:
            return f"function {self._numbers[function]}"
        # Numba imports a function's module by name when it loads cached code, so that name counts too.
        if function.__module__ not in sys.modules:
            raise UnknownValueError(f"{function.__name__} belongs to no imported module")
        self._numbers[function] = len(self._numbers)
        closure = tuple(cell.cell_contents for cell in function.__closure__ or ())
        used_globals = _select(function.__globals__, _names_in(function.__code__))
        parts = function.__module__, function.__code__, function.__defaults__, closure, used_globals
        return f"function{self.describe(parts)}"

    def _describe_intrinsic(self, intrinsic: Any) -> str:
        scope = intrinsic._defn.__globals__
        if "MODULE_CODE" not in scope:
            raise UnknownValueError(f"{scope['__name__']} defines an intrinsic, but no MODULE_CODE")
        return f"intrinsic{self.describe((intrinsic._name, scope['MODULE_CODE']))}"


def _name_in_library(value: Any) -> str | None:
    """Return the full name of a module, function or class of Python, numpy or Numba, and None for any other value."""
    if isinstance(value, ModuleType):
        name = value.__name__
    elif isinstance(value, np.ufunc):
        name = f"numpy.{value.__name__}"
    elif isinstance(value, FunctionType | BuiltinFunctionType | type):
        name = f"{value.__module__}.{value.__qualname__}"
    else:
        return None
    return name if name.partition(".")[0] in _LIBRARIES else None


def _select(scope: Mapping[str, Any], names: frozenset[str], outer: tuple[ModuleType, ...] = ()) -> dict[str, Any]:
    """Return the entries of `scope` that have one of the `names`, and likewise for our own modules among them."""
    selected = {}
    for name in names & scope.keys():
        value = scope[name]
        if not isinstance(value, ModuleType) or _name_in_library(value):
            selected[name] = value
        elif value not in outer:
            selected[name] = _select(vars(value), names, (*outer, value))
    return selected


@functools.cache
def _names_in(code: CodeType) -> frozenset[str]:
    """Return the names of the globals and attributes that `code` uses, with those of the functions inside it."""
    inner = (_names_in(item) for item in code.co_consts if isinstance(item, CodeType))
    return frozenset(code.co_names).union(*inner)


@functools.cache
def _code_digest(code: CodeType) -> str:
    """Return a digest of the instructions. The file's path and the line numbers are left out."""
    arguments = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    variables = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return digest_of(code.co_code, code.co_exceptiontable, code.co_consts, repr(arguments), repr(variables))
