"""Factor rows as LLVM vectors, which Numba's own vectoriser does not find.

In a kernel, ``a = rows(matrix, COLUMNS, block)`` views one of ``blocks(COLUMNS)``, and ``a[i]`` is then a row of it in
registers, with ``+ - * /`` against other rows and scalars. Nothing is bounds-checked. LLVM splits a row to fit the CPU.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from shmbridge.kernels.cpu.matrices import block_width

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_CACHE_LINE = 64


class RowType(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        self.vector = ir.VectorType(ir.DoubleType(), width)
        super().__init__(f"Row{width}")


class RowsType(types.Type):
    """A pointer to one block of a matrix's columns. The stride is in the type, so that indexing is a shift."""

    def __init__(self, columns: int) -> None:
        self.columns, self.row = columns, RowType(block_width(columns))
        super().__init__(f"Rows{columns}")


@register_model(RowType)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, row: RowType) -> None:
        super().__init__(manager, row, row.vector)


@register_model(RowsType)
class _RowsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, rows: RowsType) -> None:
        super().__init__(manager, rows, ir.DoubleType().as_pointer())


@intrinsic(prefer_literal=True)
def blocks(_: Any, columns: Any) -> Any:
    count = columns.literal_value // block_width(columns.literal_value)
    return types.int64(columns), lambda context, builder, signature, args: _I64(count)


@intrinsic(prefer_literal=True)
def rows(_: Any, matrix: Any, columns: Any, block: Any) -> Any:
    if matrix.dtype != types.float64 or matrix.ndim != 2 or matrix.layout != "C":
        return None
    view = RowsType(columns.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(matrix)(context, builder, args[0]).data
        return builder.gep(data, [builder.mul(args[2], _I64(view.row.width))])

    return view(matrix, columns, types.int64), emit


@intrinsic
def shifted(_: Any, view: Any, count: Any) -> Any:
    """The view whose row 0 is row `count` of `view`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(_address(context, builder, signature, args), args[0].type)

    return view(view, types.int64), emit


@intrinsic(prefer_literal=True)
def filled(_: Any, value: Any, columns: Any) -> Any:
    """A row with `value` in every lane."""
    row = RowsType(columns.literal_value).row
    return row(types.float64, columns), lambda context, builder, signature, args: _splat(builder, row, args[0])


def _splat(builder: Any, row: RowType, value: Any) -> Any:
    if value.type == row.vector:
        return value
    first = builder.insert_element(ir.Constant(row.vector, None), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_I32, row.width), None))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Of the row that the first two arguments, a view and an index, select."""
    view, index = signature.args[0], context.cast(builder, args[1], signature.args[1], types.int64)
    return builder.bitcast(builder.gep(args[0], [builder.mul(index, _I64(view.columns))]), view.row.vector.as_pointer())


@type_callable(operator.getitem)
def _type_load(_: Any) -> Any:
    return lambda view, index: view.row if isinstance(view, RowsType) else None


@lower_builtin(operator.getitem, RowsType, types.Integer)
def _load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.load(_address(context, builder, signature, args), align=8)


@type_callable(operator.setitem)
def _type_store(_: Any) -> Any:
    return lambda view, index, row: types.void if isinstance(view, RowsType) and row == view.row else None


@lower_builtin(operator.setitem, RowsType, types.Integer, RowType)
def _store(context: Any, builder: Any, signature: Any, args: Any) -> None:
    builder.store(args[2], _address(context, builder, signature, args), align=8)


@intrinsic
def prefetch(_: Any, view: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in range(0, view.row.width * 8, _CACHE_LINE):
            builder.call(function, [builder.gep(start, [_I32(offset)]), _I32(0), _I32(3), _I32(1)])

    return types.void(view, types.int64), emit


def _call_llvm(builder: Any, name: str, row: RowType, result: Any, args: list[Any], flags: tuple[str, ...] = ()) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{row.width}f64")
    return builder.call(function, args, fastmath=flags)


@intrinsic
def total(_: Any, row: Any) -> Any:
    """The sum of a row's lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        double = ir.DoubleType()
        return _call_llvm(builder, "vector.reduce.fadd", row, double, [double(-0.0), args[0]], ("reassoc",))

    return types.float64(row), emit


@intrinsic
def square_root(_: Any, row: Any) -> Any:
    return row(row), lambda context, builder, signature, args: _call_llvm(builder, "sqrt", row, row.vector, [*args])


@intrinsic
def clip(_: Any, row: Any, lower: Any, upper: Any) -> Any:
    """NaN stays NaN."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, low, high = args
        value = builder.select(builder.fcmp_ordered("<", value, low), low, value)
        return builder.select(builder.fcmp_ordered(">", value, high), high, value)

    return row(row, row, row), emit


def _define_arithmetic(instruction: str, *operators: Callable[..., Any]) -> None:
    def result_type(a: Any, b: Any) -> RowType | None:
        row, other = (a, b) if isinstance(a, RowType) else (b, a)
        return row if isinstance(row, RowType) and other in (row, types.float64) else None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = (_splat(builder, signature.return_type, arg) for arg in args)
        return getattr(builder, instruction)(*operands, flags=["contract"])

    for symbol in operators:
        type_callable(symbol)(lambda _: result_type)
        for operands in (RowType, RowType), (RowType, types.float64), (types.float64, RowType):
            lower_builtin(symbol, *operands)(emit)


_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub, operator.isub)
_define_arithmetic("fmul", operator.mul, operator.imul)
_define_arithmetic("fdiv", operator.truediv)
