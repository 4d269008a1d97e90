"""Turn kernels into machine code by Numba's pipeline, without the work that they have no use for.

Numba makes machine code of every function that a kernel calls, and wraps each for Python and for C. Here only whole
kernels become machine code, and only Python calls them.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import numba
from numba import types
from numba.core import codegen, compiler
from numba.core.registry import cpu_target
from numba.core.targetconfig import ConfigStack
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from shmbridge.kernels.runtime.digest import this_modules_code
from shmbridge.kernels.runtime.stages import Stages

MODULE_CODE = this_modules_code()  # a change anywhere in this file recompiles every kernel

F = TypeVar("F", bound=Callable[..., Any])


class Inlined(NamedTuple):
    """An inlined function is a scalar function that a kernel takes as a compile-time constant.

    Within a process, functions of equal `name` must do the same. The cache identifies a function by its code and the
    values that it uses. A user's function has no name, and its kernels are not cached.
    """

    function: Callable[..., float]
    name: str | None


class _KernelLibrary(codegen.JITCodeLibrary):
    """This library holds a kernel's LLVM code, which is optimised on its own, and then once with all that it calls."""

    def _optimize_functions(self, module: Any) -> None:
        """Run the first round. The wrapper for Python is exempt from both, since it only calls into the interpreter."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if function.is_declaration:
                continue
            if module.name == "wrapper":
                function.add_function_attribute("noinline")  # which "optnone" requires
                function.add_function_attribute("optnone")
            else:
                passes, builder = self._codegen._function_pass_manager()
                passes.run(function, builder)

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _HelperLibrary(_KernelLibrary):
    """A helper's code is optimised, and becomes machine code, only inside a kernel."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelCompiler(Stages):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


# No fastmath: the row operations allow fused multiply-adds and nothing else, so NaN still fails an epoch.
_COMMON_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}
_KERNEL_OPTIONS = _COMMON_OPTIONS | {"nogil": True, "pipeline_class": _KernelCompiler}
_INLINED_OPTIONS = _COMMON_OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}


def new_dispatcher(function: Any, suffix: str, constants: dict[str, Any]) -> Any:
    """Return Numba's dispatcher for a copy of the kernel `function` with these `constants`. Nothing is compiled yet."""
    values = dict(constants)
    for name, value in constants.items():
        if isinstance(value, Inlined):
            values[name] = numba.njit(renamed(value.function, suffix, {}), **_INLINED_OPTIONS)
    return numba.njit(renamed(function, suffix, values), **_KERNEL_OPTIONS)


def renamed(function: Any, suffix: str, constants: dict[str, Any]) -> Any:
    """Return a copy of `function` whose name ends in `suffix`, and whose globals are overridden by `constants`."""
    function = getattr(function, "py_func", function)  # a user may have jitted it already
    name = f"{function.__name__.strip('<>')}_{suffix}"
    scope = function.__globals__ | constants
    copy = FunctionType(function.__code__, scope, name, function.__defaults__, function.__closure__)
    copy.__qualname__ = name
    return copy


def helper(function: F) -> F:
    """Let kernels call `function`, which is inlined. It must take its arguments by position, and make no array."""

    def lowered(arguments: tuple[Any, ...]) -> Any:
        """Return the function's LLVM code and signature for these types of arguments, under the caller's fastmath."""
        return lowered_under(frozenset(ConfigStack().top().fastmath.flags), arguments)

    @functools.cache
    def lowered_under(fastmath: frozenset[str], arguments: tuple[Any, ...]) -> Any:
        options = _INLINED_OPTIONS | {"nopython": True, "fastmath": set(fastmath)}
        flags = cpu_target.options.parse_as_flags(compiler.Flags(), options)
        flags.no_compile = True
        contexts = cpu_target.typing_context, cpu_target.target_context
        library = _HelperLibrary(cpu_target.target_context.codegen(), function.__qualname__)
        return compiler.compile_extra(*contexts, function, arguments, None, flags, {}, library, Stages)

    class Call(AbstractTemplate):
        """Numba's type inference asks this template what a call returns."""

        key = function

        def generic(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            return None if keywords else lowered(tuple(arguments)).signature

    @lower_builtin(function, types.VarArg(types.Any))
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        callee = lowered(signature.args)
        context.add_linking_libs([callee.library])
        return context.call_internal(builder, callee.fndesc, signature, arguments)

    infer_global(function, types.Function(Call))
    return function
