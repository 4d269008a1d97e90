"""Read indices inside a kernel: as int64 whatever their type, and without Numba's test for negative subscripts.

These are intrinsics, as `rows.py` explains. Nearly every kernel calls them, and helpers would be slower to compile.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shmbridge.kernels.runtime.digest import this_modules_code

MODULE_CODE = this_modules_code()  # a change anywhere in this file recompiles the kernels that use it


@intrinsic
def index_at(_: Any, table: Any, row: Any, column: Any) -> Any:
    """Return ``table[row, column]``. For coordinates, the row is a mode and the column is an entry's position."""
    return types.int64(table, types.int64, types.int64), _emit_load


@intrinsic
def int_at(_: Any, array: Any, position: Any) -> Any:
    """Return ``array[position]``."""
    return types.int64(array, types.int64), _emit_load


def _emit_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit the load of the element of a call's first argument that its other arguments select."""
    array_type = signature.args[0]
    value, *subscripts = args
    array = context.make_array(array_type)(context, builder, value)
    address = cgutils.get_item_pointer(context, builder, array_type, array, subscripts)
    element = context.unpack_value(builder, array_type.dtype, address, align=None if array_type.aligned else 1)
    return context.cast(builder, element, array_type.dtype, types.int64)
