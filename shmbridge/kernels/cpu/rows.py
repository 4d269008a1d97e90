"""Factor rows as LLVM vectors, which Numba's own vectoriser does not find.

In a kernel, ``a = rows(matrix, COLUMNS, WIDTH, block)`` views `WIDTH` of the matrix's columns, and ``a[i]`` is then a
row of it in registers, with ``+ - * /`` against other rows and scalars. Its lanes have the matrix's type, float32 or
float64. Nothing is bounds-checked. LLVM splits a row to fit the CPU, and keeps the rows of a read-only matrix in
registers across stores, so no writable argument may overlap one.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from shmbridge.kernels.runtime.digest import this_modules_code

MODULE_CODE = this_modules_code()  # a change anywhere in this file recompiles the kernels that use it

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_CACHE_LINE = 64


class RowType(types.Type):
    def __init__(self, lane: Any, width: int) -> None:
        self.lane, self.width = lane, width
        self.vector = ir.VectorType(ir.DoubleType() if lane == types.float64 else ir.FloatType(), width)
        super().__init__(f"Row({lane}, {width})")


class RowsType(types.Type):
    """A pointer to one block of a matrix's columns. The stride is in the type, so that indexing is a shift."""

    def __init__(self, row: RowType, columns: int, mutable: bool) -> None:
        self.row, self.columns, self.mutable = row, columns, mutable
        super().__init__(f"Rows({row}, {columns}, {mutable})")


@register_model(RowType)
class _RowModel(models.PrimitiveModel):
    def __init__(self, manager: Any, row: RowType) -> None:
        super().__init__(manager, row, row.vector)


@register_model(RowsType)
class _RowsModel(models.PrimitiveModel):
    def __init__(self, manager: Any, rows: RowsType) -> None:
        super().__init__(manager, rows, rows.row.vector.element.as_pointer())


@intrinsic(prefer_literal=True)
def rows(_: Any, matrix: Any, columns: Any, width: Any, block: Any) -> Any:
    if matrix.dtype not in (types.float32, types.float64) or matrix.layout != "C":
        return None
    view = RowsType(RowType(matrix.dtype, width.literal_value), columns.literal_value, matrix.mutable)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(matrix)(context, builder, args[0]).data
        return builder.gep(data, [builder.mul(args[3], _I64(view.row.width))])

    return view(matrix, columns, width, types.int64), emit


@intrinsic
def shifted(_: Any, view: Any, count: Any) -> Any:
    """The view whose row 0 is row `count` of `view`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(_address(context, builder, signature, args), args[0].type)

    return view(view, types.int64), emit


@intrinsic
def beside(_: Any, view: Any, blocks: Any) -> Any:
    """The view of the columns that lie this many `blocks` further on."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [builder.mul(args[1], _I64(view.row.width))])

    return view(view, types.int64), emit


@intrinsic
def filled(_: Any, view: Any, value: Any) -> Any:
    """A row like those of `view`, from a scalar or from a row of the other type."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _as_row(context, builder, args[1], value, view.row)

    return view.row(view, value), emit


def _as_row(context: Any, builder: Any, value: Any, kind: Any, row: RowType) -> Any:
    if kind == row:
        return value
    if isinstance(kind, RowType):
        return (builder.fpext if row.lane == types.float64 else builder.fptrunc)(value, row.vector)
    return _splat(builder, row.vector, context.cast(builder, value, kind, row.lane))


def _splat(builder: Any, vector: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(vector, None), value, _I32(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(_I32, vector.count), None))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Of the row that the first two arguments, a view and an index, select."""
    view, index = signature.args[0], context.cast(builder, args[1], signature.args[1], types.int64)
    return builder.bitcast(builder.gep(args[0], [builder.mul(index, _I64(view.columns))]), view.row.vector.as_pointer())


@type_callable(operator.getitem)
def _type_load(_: Any) -> Any:
    return lambda view, index: view.row if isinstance(view, RowsType) else None


@lower_builtin(operator.getitem, RowsType, types.Integer)
def _load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    row = builder.load(_address(context, builder, signature, args), align=4)
    if not signature.args[0].mutable:
        row.set_metadata("invariant.load", builder.module.add_metadata([]))
    return row


@type_callable(operator.setitem)
def _type_store(_: Any) -> Any:
    def result_type(view: Any, index: Any, row: Any) -> Any:
        return types.void if isinstance(view, RowsType) and view.mutable and row == view.row else None

    return result_type


@lower_builtin(operator.setitem, RowsType, types.Integer, RowType)
def _store(context: Any, builder: Any, signature: Any, args: Any) -> None:
    builder.store(args[2], _address(context, builder, signature, args), align=4)


@intrinsic
def prefetch(_: Any, source: Any, index: Any) -> Any:
    """A row of a view, or an element of a contiguous array, by its flat index."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if isinstance(source, RowsType):
            address = _address(context, builder, signature, args)
            size = source.row.width * source.row.lane.bitwidth // 8
        else:
            address, size = builder.gep(context.make_array(source)(context, builder, args[0]).data, [args[1]]), 1
        start = builder.bitcast(address, cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for offset in range(0, size, _CACHE_LINE):
            builder.call(function, [builder.gep(start, [_I32(offset)]), _I32(0), _I32(3), _I32(1)])

    return types.void(source, types.int64), emit


def _call_llvm(builder: Any, name: str, row: RowType, result: Any, args: list[Any], flags: tuple[str, ...] = ()) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{row.width}f{row.lane.bitwidth}")
    return builder.call(function, args, fastmath=flags)


@intrinsic
def total(_: Any, row: Any) -> Any:
    """The sum of a row's lanes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lane = row.vector.element
        return _call_llvm(builder, "vector.reduce.fadd", row, lane, [lane(-0.0), args[0]], ("reassoc",))

    return row.lane(row), emit


def _lanewise(name: str) -> Any:
    def function(_: Any, row: Any) -> Any:
        return row(row), lambda context, builder, signature, args: _call_llvm(builder, name, row, row.vector, [*args])

    function.__name__ = name
    return intrinsic(function)


square_root, magnitude = _lanewise("sqrt"), _lanewise("fabs")


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Lane by lane, ``then if a < b else otherwise``. Any but `a` may be a scalar."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right, *choices = (_as_row(context, builder, *arg, a) for arg in zip(args, signature.args, strict=True))
        return builder.select(builder.fcmp_ordered("<", left, right), *choices)

    return a(a, b, then, otherwise), emit


@intrinsic
def holds(_: Any, array: Any, start: Any, value: Any) -> Any:
    """Whether `value` is in the cache line of 32-bit integers that begins at the flat index `start`."""
    line = ir.VectorType(_I32, _CACHE_LINE // 4)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        slots = builder.load(builder.bitcast(address, line.as_pointer()), align=4)
        equal = builder.icmp_unsigned("==", slots, _splat(builder, line, args[2]))
        mask = builder.bitcast(equal, ir.IntType(line.count))
        return builder.icmp_unsigned("!=", mask, mask.type(0))

    return types.boolean(array, types.int64, types.uint32), emit


def _define_arithmetic(instruction: str, *operators: Callable[..., Any]) -> None:
    def result_type(a: Any, b: Any) -> RowType | None:
        """The first row's type: the other operand is converted to it."""
        row, other = (a, b) if isinstance(a, RowType) else (b, a)
        return row if isinstance(row, RowType) and isinstance(other, RowType | types.Float) else None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row = signature.return_type
        operands = (_as_row(context, builder, *arg, row) for arg in zip(args, signature.args, strict=True))
        return getattr(builder, instruction)(*operands, flags=["contract"])

    for symbol in operators:
        type_callable(symbol)(lambda _: result_type)
        for operands in (RowType, RowType), (RowType, types.Float), (types.Float, RowType):
            lower_builtin(symbol, *operands)(emit)


_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub, operator.isub)
_define_arithmetic("fmul", operator.mul, operator.imul)
_define_arithmetic("fdiv", operator.truediv)
