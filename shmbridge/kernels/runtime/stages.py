"""Take a function from bytecode to LLVM's instructions, by those of Numba's stages that kernels need.

Kernels have no closures, comprehensions, generators or ``with`` statements, so the stages for those are left out. So is
the analysis of variables' lifetimes that Numba repeats after most stages, and which only frees arrays.
"""

from collections.abc import Hashable
from typing import Any

from numba import types
from numba.core import analysis, compiler, ir, ir_utils, lowering, ssa, transforms, typed_passes, untyped_passes
from numba.core.targetconfig import ConfigStack

from shmbridge.kernels.runtime.digest import this_modules_code

MODULE_CODE = this_modules_code()  # a change anywhere in this file recompiles every kernel

_BORROWING = "getitem", "static_getitem", "getattr", "getiter", "iternext"  # their results only refer to other arrays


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
            if _makes_arrays(state):
                _keep_until_return(state.func_ir, state.typemap)
                typed_passes.IRLegalization().run_pass(state)  # this marks where each array is freed
            else:  # the caller keeps the arguments alive, so nothing needs Numba's counting of references
                state.targetctx = state.targetctx.subtarget(enable_nrt=False)
            _Lowering().run_pass(state)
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
    code.blocks = ir_utils.rename_labels(code.blocks)  # so that assignments are lowered before their uses
    code._definitions = ir_utils.build_definitions(code.blocks)


class _Remembering:
    """This stands in for Numba's typing context, and resolves each kind of call in a function only once.

    Numba tries all overloads of an operator in turn, for each use of it and in each round of the inference.
    """

    def __init__(self, context: Any) -> None:
        self._context = context
        self._signatures: dict[Hashable, Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        key = function, tuple(arguments), tuple(keywords.items())
        if key not in self._signatures:
            self._signatures[key] = self._context.resolve_function_type(function, arguments, keywords)
        return self._signatures[key]


def _makes_arrays(state: Any) -> bool:
    """Return whether the function may allocate an array, or returns one."""
    results = [state.return_type]
    for operation, signature in state.calltypes.items():
        if isinstance(operation, ir.SetItem | ir.StaticSetItem):
            results.append(signature.args[-1])  # an array that is assigned is copied first, if it overlaps its target
        elif signature and getattr(operation, "op", None) not in _BORROWING:
            results.append(signature.return_type)
    return any(_has_references(state.targetctx, result) for result in results)


def _has_references(context: Any, kind: Any) -> bool:
    """Return whether values of the type `kind` hold memory whose references Numba counts, as arrays do."""
    return bool(context.data_model_manager[kind].contains_nrt_meminfo())


def _keep_until_return(code: Any, variable_types: dict[str, Any]) -> None:
    """Assign each array that a call has returned to itself, before each return.

    Numba frees an array after its last use, and does not know that a view of its rows may be used later.
    """
    made = [
        statement.target
        for block in code.blocks.values()
        for statement in block.find_insts(ir.Assign)
        if getattr(statement.value, "op", None) == "call"
        if isinstance(variable_types[statement.target.name], types.Array)
    ]
    for block in code.blocks.values():
        if isinstance(block.terminator, ir.Return):
            for array in made:
                block.insert_before_terminator(ir.Assign(array, array, block.loc))


class _Lower(lowering.Lower):
    """This writes a function's LLVM instructions, and keeps more of its variables out of memory than Numba does."""

    def _find_singly_assigned_variable(self) -> None:
        """Add those that are used in other blocks, unless they have references to count."""
        super()._find_singly_assigned_variable()
        for name, values in self.func_ir._definitions.items():
            is_counted = self.context.enable_nrt and _has_references(self.context, self.typeof(name))
            if len(values) == 1 and not is_counted:
                self._singly_assigned_vars.add(name)

    def delvar(self, name: str) -> None:
        """Leave a variable without references alone. Numba would move it into memory, if it is not assigned yet."""
        if _has_references(self.context, self.typeof(name)):
            super().delvar(name)


class _Lowering(typed_passes.NativeLowering):
    lowering_class = _Lower
