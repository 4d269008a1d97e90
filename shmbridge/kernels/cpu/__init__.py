"""These kernels run on the CPU. Most are Numba functions that are compiled on demand and cached.

They share these conventions:

- The *stack* is one matrix that holds the factors of all modes, one below the other. Index i of a mode is the stack's
  row ``shift + i``, and `shifts` has that number for each mode.
- `coords` is modes x entries, and a `span` is a half-open range ``(start, stop)``.
- `listed` holds the numbers of the rows to work on. Rows that are not listed cost nothing.
- The rank is padded with zeros to more columns, which are taken in blocks of WIDTH, one vector to a block. A kernel
  that holds whole rows in registers has their number as the constant COLUMNS. The others read it from their arrays.
- Globals that are declared with `constant()` are set by keyword in each call. Branches on them cost nothing.
- A subscript is cast to `np.uint64` to spare Numba's test for a negative one.
"""
