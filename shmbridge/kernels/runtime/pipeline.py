"""Numba's pipeline, without the work that kernels have no use for.

Numba makes machine code of every function that a kernel calls, and wraps each for Python and for C. Here only whole
kernels become machine code, and only Python calls them.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from numba import types
from numba.core import codegen, compiler
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

F = TypeVar("F", bound=Callable[..., Any])


class _KernelLibrary(codegen.JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """The first of two rounds. Numba would also give it to each declaration, and to the wrapper for Python."""
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration and module.name != "wrapper":
                passes, builder = self._codegen._function_pass_manager()
                passes.run(function, builder)


class _HelperLibrary(_KernelLibrary):
    """Its code gets the second round, and becomes machine code, only inside a kernel."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelCompiler(compiler.Compiler):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


# No fastmath: the row operations allow fused multiply-adds and nothing else, so NaN still fails an epoch.
_COMMON = {"error_model": "numpy", "no_cfunc_wrapper": True}
KERNEL_OPTIONS = _COMMON | {"nogil": True, "pipeline_class": _KernelCompiler}
INLINED_OPTIONS = _COMMON | {"forceinline": True, "no_cpython_wrapper": True}


def helper(function: F) -> F:
    """Lets kernels call `function`, which is inlined. It takes its arguments by position, and makes no array."""

    @functools.cache
    def lowered(arguments: tuple[Any, ...]) -> Any:
        flags = cpu_target.options.parse_as_flags(compiler.Flags(), INLINED_OPTIONS | {"nopython": True, "_nrt": False})
        flags.no_compile = True
        contexts = cpu_target.typing_context, cpu_target.target_context
        library = _HelperLibrary(cpu_target.target_context.codegen(), function.__qualname__)
        return compiler.compile_extra(*contexts, function, arguments, None, flags, {}, library)

    class Call(AbstractTemplate):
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
