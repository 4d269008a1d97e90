"""Give kernels factor rows as LLVM vectors, which Numba's own vectoriser does not find.

In a kernel, ``view = rows(matrix, columns, WIDTH, block)`` is a *view* of WIDTH of the matrix's columns. Then
``view[i]`` is a *row* in registers, which has ``+ - * /`` with other rows and with scalars. A row's elements are its
*lanes*. They have the matrix's type, float32 or float64. ``view[i, lane]`` is one of them, in memory.

Nothing is bounds-checked. LLVM splits a row to fit the CPU's vectors. It keeps the rows of a read-only matrix in
registers across stores, so no writable argument may overlap such a matrix.

Each function under ``@intrinsic`` is called at compile time, with Numba's typing context and the *types* of the
arguments. It returns the call's signature, and a function `emit` that writes the LLVM instructions. The docstrings
describe the call as a kernel sees it.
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

_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_TWO_INDICES = types.UniTuple(types.int64, 2)
_CACHE_LINE = 64  # bytes
_ALIGNMENT = 4  # bytes: that of a float32, so that a row may start at any element
_READ_INTO_EVERY_CACHE = _I32(0), _I32(3), _I32(1)  # for llvm.prefetch: a read, of the highest locality, of data


class RowType(types.Type):
    """This is Numba's type for a row: `width` numbers of the type `lane`, held in registers.

    Its `vector` has a power of two of lanes, since LLVM takes any other apart into scalars at each turn of a loop.
    The spare lanes are undefined, and registers that hold only those are never computed.
    """

    def __init__(self, lane: Any, width: int) -> None:
        self.lane = lane
        self.width = width
        element = ir.DoubleType() if lane == types.float64 else ir.FloatType()
        self.in_memory = ir.VectorType(element, width)
        self.vector = ir.VectorType(element, 1 << (width - 1).bit_length())
        super().__init__(f"Row({lane}, {width})")


class ViewType(types.Type):
    """A view is a pointer to one block of a matrix's columns, with the number of elements from one row to the next."""

    def __init__(self, row: RowType, mutable: bool) -> None:
        self.row = row
        self.mutable = mutable
        self.pair = ir.LiteralStructType([row.vector.element.as_pointer(), _I64])
        super().__init__(f"View({row}, {mutable})")


@register_model(RowType)
class _RowModel(models.PrimitiveModel):
    """LLVM holds a row as a vector."""

    def __init__(self, manager: Any, row: RowType) -> None:
        super().__init__(manager, row, row.vector)


@register_model(ViewType)
class _ViewModel(models.PrimitiveModel):
    """LLVM holds a view as a pair: a pointer to the first lane of row 0, and the stride."""

    def __init__(self, manager: Any, view: ViewType) -> None:
        super().__init__(manager, view, view.pair)


@intrinsic(prefer_literal=True)
def rows(_: Any, matrix: Any, columns: Any, width: Any, block: Any) -> Any:
    """Return a view of `width` columns from ``block * width`` on.

    `matrix` is any C-contiguous array, which is read as rows of `columns` elements. `width` must be a
    compile-time constant.
    """
    if matrix.dtype not in (types.float32, types.float64) or matrix.layout != "C":
        return None
    view = ViewType(RowType(matrix.dtype, width.literal_value), matrix.mutable)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, stride, _width, block_number = args
        data = context.make_array(matrix)(context, builder, array).data
        first = builder.gep(data, [builder.mul(block_number, _I64(view.row.width))])
        return builder.insert_value(builder.insert_value(view.pair(ir.Undefined), first, 0), stride, 1)

    return view(matrix, types.int64, width, types.int64), emit


@intrinsic
def width_of(_: Any, view: Any) -> Any:
    """Return the number of lanes in the rows of `view`, as a compile-time constant."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _I64(view.row.width)

    return types.literal(view.row.width)(view), emit


@intrinsic
def shifted(_: Any, view: Any, count: Any) -> Any:
    """Return the view whose row 0 is row `count` of `view`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.insert_value(args[0], _first_lane(context, builder, signature, args), 0)

    return view(view, types.int64), emit


@intrinsic
def in_block(_: Any, view: Any, block: Any) -> Any:
    """Return the view of another `block` of the same matrix, given the `view` of its block 0."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pair, block_number = args
        first = builder.gep(builder.extract_value(pair, 0), [builder.mul(block_number, _I64(view.row.width))])
        return builder.insert_value(pair, first, 0)

    return view(view, types.int64), emit


@intrinsic
def flat_at(_: Any, array: Any, index: Any) -> Any:
    """Return ``array.flat[index]`` for a C-contiguous array of floats."""
    if not isinstance(array.dtype, types.Float) or array.layout != "C":
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.load(builder.gep(data, [args[1]]))

    return array.dtype(array, types.int64), emit


@intrinsic
def as_row(_: Any, view: Any, value: Any) -> Any:
    """Return `value` as a row like those of `view`. A scalar goes into every lane, and a row is converted."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _converted(context, builder, args[1], value, view.row)

    return view.row(view, value), emit


def _converted(context: Any, builder: Any, value: Any, value_type: Any, row: RowType) -> Any:
    """Emit the conversion of a scalar or a row to the type `row`."""
    if value_type == row:
        return value
    if isinstance(value_type, RowType):
        convert = builder.fpext if row.lane == types.float64 else builder.fptrunc
        return convert(value, row.vector)
    return _broadcast(builder, row.vector, context.cast(builder, value, value_type, row.lane))


def _all_converted(context: Any, builder: Any, signature: Any, args: Any, row: RowType) -> list[Any]:
    """Emit the conversion of each of a call's arguments to the type `row`."""
    typed = zip(args, signature.args, strict=True)
    return [_converted(context, builder, value, value_type, row) for value, value_type in typed]


def _broadcast(builder: Any, vector: Any, value: Any) -> Any:
    """Emit a vector of the type `vector` that has `value` in every lane."""
    in_first_lane = builder.insert_element(ir.Constant(vector, None), value, _I32(0))
    all_from_first = ir.Constant(ir.VectorType(_I32, vector.count), None)
    return builder.shuffle_vector(in_first_lane, in_first_lane, all_from_first)


def _resized(builder: Any, value: Any, vector: Any) -> Any:
    """Emit a vector of the type `vector` that begins with the lanes of `value`. Any further lanes are undefined."""
    if value.type == vector:
        return value
    lanes = [_I32(min(lane, value.type.count)) for lane in range(vector.count)]
    undefined = ir.Constant(value.type, ir.Undefined)
    return builder.shuffle_vector(value, undefined, ir.Constant(ir.VectorType(_I32, vector.count), lanes))


def _first_lane(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit the address of the first lane of the row that a call's first two arguments, a view and an index, select."""
    pair = args[0]
    index = context.cast(builder, args[1], signature.args[1], types.int64)
    offset = builder.mul(index, builder.extract_value(pair, 1))
    return builder.gep(builder.extract_value(pair, 0), [offset])


def _row_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit the same address, as that of the whole row."""
    first = _first_lane(context, builder, signature, args)
    return builder.bitcast(first, signature.args[0].row.in_memory.as_pointer())


def _lane_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit the address of the lane that a call's first two arguments, a view and a pair of indices, select."""
    pair = args[0]
    index, lane = cgutils.unpack_tuple(builder, context.cast(builder, args[1], signature.args[1], _TWO_INDICES))
    offset = builder.add(builder.mul(index, builder.extract_value(pair, 1)), lane)
    return builder.gep(builder.extract_value(pair, 0), [offset])


@type_callable(operator.getitem)
def _type_load(_: Any) -> Any:
    def result_type(view: Any, index: Any) -> Any:
        if not isinstance(view, ViewType):
            return None
        return view.row.lane if isinstance(index, types.BaseTuple) else view.row

    return result_type


@lower_builtin(operator.getitem, ViewType, types.Integer)
def _load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit ``view[index]``."""
    row = builder.load(_row_address(context, builder, signature, args), align=_ALIGNMENT)
    if not signature.args[0].mutable:
        row.set_metadata("invariant.load", builder.module.add_metadata([]))
    return _resized(builder, row, signature.return_type.vector)


@lower_builtin(operator.getitem, ViewType, types.BaseTuple)
def _load_lane(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit ``view[index, lane]``."""
    return builder.load(_lane_address(context, builder, signature, args))


@type_callable(operator.setitem)
def _type_store(_: Any) -> Any:
    def result_type(view: Any, index: Any, value: Any) -> Any:
        if not isinstance(view, ViewType) or not view.mutable:
            return None
        fits = isinstance(value, types.Float) if isinstance(index, types.BaseTuple) else value == view.row
        return types.void if fits else None

    return result_type


@lower_builtin(operator.setitem, ViewType, types.BaseTuple, types.Float)
def _store_lane(context: Any, builder: Any, signature: Any, args: Any) -> None:
    """Emit ``view[index, lane] = number``."""
    view, _, number_type = signature.args
    number = context.cast(builder, args[2], number_type, view.row.lane)
    builder.store(number, _lane_address(context, builder, signature, args))


@lower_builtin(operator.setitem, ViewType, types.Integer, RowType)
def _store(context: Any, builder: Any, signature: Any, args: Any) -> None:
    """Emit ``view[index] = row``."""
    row = _resized(builder, args[2], signature.args[2].in_memory)
    builder.store(row, _row_address(context, builder, signature, args), align=_ALIGNMENT)


@intrinsic
def prefetch(_: Any, source: Any, index: Any) -> Any:
    """Start to load into the cache a row of a view, or the element of a contiguous array that has this flat index.

    A prefetch never faults, so the index may be out of bounds.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if isinstance(source, ViewType):
            address = _row_address(context, builder, signature, args)
            byte_count = source.row.width * source.row.lane.bitwidth // 8
        else:
            address = builder.gep(context.make_array(source)(context, builder, args[0]).data, [args[1]])
            byte_count = 1
        start = builder.bitcast(address, cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        for offset in range(0, byte_count, _CACHE_LINE):
            builder.call(function, [builder.gep(start, [_I32(offset)]), *_READ_INTO_EVERY_CACHE])

    return types.void(source, types.int64), emit


def _call_llvm(builder: Any, name: str, row: RowType, result: Any, args: list[Any], flags: tuple[str, ...] = ()) -> Any:
    """Emit a call of LLVM's built-in function `name` for vectors like `row`. `result` is the type that it returns."""
    function_type = ir.FunctionType(result, [arg.type for arg in args])
    full_name = f"llvm.{name}.v{args[-1].type.count}f{row.lane.bitwidth}"
    function = cgutils.get_or_insert_function(builder.module, function_type, full_name)
    return builder.call(function, args, fastmath=flags)


@intrinsic
def lane_sum(_: Any, row: Any) -> Any:
    """Return the sum of a row's lanes, added in whatever order is fastest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lane = row.vector.element
        return _call_llvm(
            builder,
            "vector.reduce.fadd",
            row,
            lane,
            [lane(-0.0), _resized(builder, args[0], row.in_memory)],
            ("reassoc",),
        )

    return row.lane(row), emit


def _lanewise(name: str) -> Any:
    """Return an intrinsic that applies LLVM's function `name` to each lane of a row."""

    def function(_: Any, row: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return _call_llvm(builder, name, row, row.vector, list(args))

        return row(row), emit

    function.__name__ = name
    return intrinsic(function)


square_root = _lanewise("sqrt")
magnitude = _lanewise("fabs")


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Return ``then if a < b else otherwise``, lane by lane. Any argument but `a` may be a scalar."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right, *choices = _all_converted(context, builder, signature, args, a)
        return builder.select(builder.fcmp_ordered("<", left, right), *choices)

    return a(a, b, then, otherwise), emit


@intrinsic
def line_contains(_: Any, array: Any, start: Any, value: Any) -> Any:
    """Return whether `value` is in the cache line of 32-bit integers that begins at the flat index `start`."""
    line = ir.VectorType(_I32, _CACHE_LINE // 4)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        integers, first, wanted = args
        address = builder.gep(context.make_array(array)(context, builder, integers).data, [first])
        slots = builder.load(builder.bitcast(address, line.as_pointer()), align=_ALIGNMENT)
        equal = builder.icmp_unsigned("==", slots, _broadcast(builder, line, wanted))
        mask = builder.bitcast(equal, ir.IntType(line.count))
        return builder.icmp_unsigned("!=", mask, mask.type(0))

    return types.boolean(array, types.int64, types.uint32), emit


def _define_arithmetic(instruction: str, *operators: Callable[..., Any]) -> None:
    """Make Python's `operators` emit LLVM's `instruction`, for two rows or for a row and a float."""

    def result_type(a: Any, b: Any) -> RowType | None:
        """Return the type of the first operand that is a row. The other operand is converted to that type."""
        row, other = (a, b) if isinstance(a, RowType) else (b, a)
        return row if isinstance(row, RowType) and isinstance(other, RowType | types.Float) else None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = _all_converted(context, builder, signature, args, signature.return_type)
        return getattr(builder, instruction)(*operands, flags=["contract"])  # this allows fused multiply-adds

    for symbol in operators:
        type_callable(symbol)(lambda _: result_type)
        for operands in (RowType, RowType), (RowType, types.Float), (types.Float, RowType):
            lower_builtin(symbol, *operands)(emit)


_define_arithmetic("fadd", operator.add, operator.iadd)
_define_arithmetic("fsub", operator.sub, operator.isub)
_define_arithmetic("fmul", operator.mul, operator.imul)
_define_arithmetic("fdiv", operator.truediv)
