"""Take a function from bytecode to LLVM's instructions, by those of Numba's stages that kernels need.

Kernels have no closures, comprehensions, generators or ``with`` statements, so the stages for those are left out. So is
the analysis of variables' lifetimes that Numba repeats after most stages, and which only frees arrays.
"""

import functools
from typing import Any

from numba import types
from numba.core import analysis, compiler, ir, ir_utils, ssa, transforms, typed_passes, untyped_passes
from numba.core.targetconfig import ConfigStack

from shmbridge.kernels.runtime.digest import this_modules_code

MODULE_CODE = this_modules_code()  # a change anywhere in this file recompiles every kernel


class Stages(compiler.CompilerBase):
    """This compiler runs the stages in turn. Each reads and changes the `state`."""

    def _compile_core(self) -> Any:
        state = self.state
        with ConfigStack().enter(state.flags.copy()):
            untyped_passes.TranslateByteCode().run_pass(state)
            untyped_passes.FixupArgs().run_pass(state)
            _fold_branches(state.func_ir, state.args)
            untyped_passes.GenericRewrites().run_pass(state)
            _infer_types(state)
            typed_passes.InlineOverloads().run_pass(state)
            if _makes_arrays(state.calltypes):
                typed_passes.IRLegalization().run_pass(state)  # this marks where each array is freed
            else:  # the caller keeps the arguments alive, so nothing needs Numba's counting of references
                state.targetctx = state.targetctx.subtarget(enable_nrt=False)
            typed_passes.NativeLowering().run_pass(state)
            typed_passes.NoPythonBackend().run_pass(state)
        return state.cr


def _fold_branches(code: Any, arguments: tuple[Any, ...]) -> None:
    """Remove the branches on compile-time constants, and the tests and jumps that they leave behind."""
    analysis.rewrite_semantic_constants(code, arguments)
    analysis.dead_branch_prune(code, arguments)
    for block in code.blocks.values():
        if isinstance(block.terminator, ir.Jump):
            _remove_last_test(block.body)
    ir_utils.merge_adjacent_blocks(code.blocks)
    code.blocks = transforms.canonicalize_cfg(code.blocks)
    code._definitions = ir_utils.build_definitions(code.blocks)


def _remove_last_test(statements: list[Any]) -> None:
    """Remove the call of `bool` that is left before a jump, if that was a branch."""
    match statements[-3:-1]:
        case [ir.Assign(value=ir.Global(name="bool")), ir.Assign(target=result)] if result.name.endswith("pred"):
            del statements[-3:-1]


def _infer_types(state: Any) -> None:
    """Find the type of each variable and call. A name may have another type after each assignment."""
    code = ssa.reconstruct_ssa(state.func_ir)
    code._definitions = ir_utils.build_definitions(code.blocks)
    contexts = _Remembering(state.typingctx), state.targetctx
    found = typed_passes.type_inference_stage(*contexts, code, state.args, state.return_type)
    state.typemap = found.typemap
    state.calltypes = found.calltypes
    state.return_type = found.return_type
    state.func_ir = typed_passes.PreLowerStripPhis()._strip_phi_nodes(code)
    code._definitions = ir_utils.build_definitions(code.blocks)


class _Remembering:
    """This stands in for Numba's typing context, and resolves each kind of call only once in a process.

    Numba tries all overloads of an operator in turn, for each use of it and in each round of the inference.
    """

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        return _resolved(self._context, function, tuple(arguments), tuple(keywords.items()))


@functools.cache
def _resolved(context: Any, function: Any, arguments: tuple[Any, ...], keywords: tuple[Any, ...]) -> Any:
    return context.resolve_function_type(function, arguments, dict(keywords))


def _makes_arrays(calls: dict[Any, Any]) -> bool:
    """Return whether any of the `calls`, which map operations to their signatures, may allocate an array."""
    for operation, signature in calls.items():
        if isinstance(operation, ir.SetItem | ir.StaticSetItem):
            made = signature.args[-1]  # an array that is assigned is copied first, if it overlaps its target
        elif signature is None or operation.op in ("getitem", "static_getitem", "getattr"):
            continue
        else:
            made = signature.return_type
        if isinstance(made, types.Array):
            return True
    return False
