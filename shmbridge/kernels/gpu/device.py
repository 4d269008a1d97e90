"""Open a GPU, keep arrays on it, and launch kernels. All work goes in order through the default stream."""

import gc
import sys
import time
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from shmbridge.errors import InputError
from shmbridge.kernels.cpu.basics.matrices import Rows
from shmbridge.kernels.cpu.basics.row_moves import Indices
from shmbridge.kernels.device import Array, Device
from shmbridge.kernels.runtime.compiler import Inlined, Kernel, key_of
from shmbridge.kernels.runtime.pipeline import renamed
from shmbridge.tensor.dense import order_of

Launch = Callable[..., None]  # starts a kernel, and does not wait for it

BLOCKS_PER_MULTIPROCESSOR = 16  # more than can run at once, so that a grid of this size keeps the GPU full

_variants: dict[Hashable, Any] = {}  # by function and constants


class Gpu(Device):
    """A Gpu is one card, whose arrays are CuPy's."""

    tile_cells = 1 << 24
    block_threads = 256  # in each block of every launch

    def __init__(self, xp: Any, name: str, bus: str, most_blocks: int) -> None:
        self.xp = xp
        self.name = name
        self.bus = bus  # the PCI address, which tells whether two procs have the same card
        self.most_blocks = most_blocks
        self._uploaded: dict[int, Array] = {}  # lists of rows, by the id of the host's array

    def upload(self, array: NDArray[Any]) -> Array:
        """Copy an array to the GPU. A contiguous array is read straight from its own memory, and keeps its order."""
        order = order_of(array)
        copy = self.xp.empty(array.shape, array.dtype, order)
        copy.set(np.asarray(array, order=order))
        return copy

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.get())

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return self.xp.zeros(shape, dtype)

    def free_bytes(self) -> float:
        """Return the memory that is free on the card, with what CuPy holds for reuse."""
        free, _total = self.xp.cuda.Device().mem_info
        return float(free + self.xp.get_default_memory_pool().free_bytes())

    def indices(self, listed: Indices) -> Array:
        """Return the GPU's copy of a list of rows that never changes. It is uploaded once, and lives as long."""
        if id(listed) not in self._uploaded:
            self._uploaded[id(listed)] = self.upload(listed)
            weakref.finalize(listed, self._uploaded.pop, id(listed))
        return self._uploaded[id(listed)]

    def take_rows(self, buffer: Rows, matrix: Array, listed: Indices, are_sums: bool) -> None:
        buffer[:] = self.download(matrix[0][self.indices(listed)])
        if are_sums:
            matrix[0][self.indices(listed)] = 0

    def put_rows(self, matrix: Array, buffer: Rows, listed: Indices, add: bool) -> None:
        if add:  # a row can come from several procs
            self.xp.add.at(matrix, self.indices(listed), self.upload(buffer))
        else:
            matrix[self.indices(listed)] = self.upload(buffer)

    def blocks_for(self, threads: int) -> int:
        """Return how many blocks to launch for so many threads. Kernels loop over their work, so fewer will do."""
        needed = -(-threads // self.block_threads)
        return max(min(needed, self.most_blocks), 1)

    def bind(self, function: Any, blocks: int | tuple[int, int], *arguments: Any, **constants: Any) -> Launch:
        """Return a launch of `function` on a grid of `blocks`. The launch takes any arguments that follow these.

        Keywords are compile-time constants, which replace the function's globals.
        """
        kernel = variant(function, tuple(constants.items()))
        bound = [self._for_kernel(argument) for argument in arguments]
        configured = kernel[blocks, self.block_threads]

        def launch(*more: Any) -> None:
            compiled_before = len(kernel.overloads)
            began = time.perf_counter()
            configured(*bound, *more)
            if len(kernel.overloads) > compiled_before:
                Kernel.seconds_compiling += time.perf_counter() - began

        return launch

    def _for_kernel(self, argument: Any) -> Any:
        """Wrap a CuPy array for Numba, which would otherwise wait for the array's stream at every launch."""
        from numba import cuda

        return cuda.as_cuda_array(argument, sync=False) if isinstance(argument, self.xp.ndarray) else argument


class SimulatedGpu(Gpu):
    """Numba's simulator runs each of a kernel's threads as a Python thread, on numpy arrays. It is for tests."""

    block_threads = 4

    def __init__(self) -> None:
        super().__init__(np, "CUDA simulator", bus="", most_blocks=2)

    def upload(self, array: NDArray[Any]) -> Array:
        return array.copy("A")

    def download(self, array: Array) -> NDArray[Any]:
        return np.array(array)

    def free_bytes(self) -> float:
        return 2.0**32

    def bind(self, function: Any, blocks: int | tuple[int, int], *arguments: Any, **constants: Any) -> Launch:
        from numba import cuda

        silent = cuda.jit(_Silent(variant(function, tuple(constants.items())).fn))
        return partial(silent[blocks, self.block_threads], *arguments)


class _Silent:
    """This wraps a simulated thread's work so that, as on a GPU, overflow and NaN give no warning.

    A module's first warning adds a key to its globals, over which the simulator's other threads iterate.
    """

    def __init__(self, function: Any) -> None:
        self._function = function
        self.__globals__ = function.__globals__  # where the simulator puts its own `cuda`

    def __call__(self, *arguments: Any) -> None:
        with np.errstate(all="ignore"):  # each thread has its own state
            self._function(*arguments)


def variant(function: Any, constants: tuple[tuple[str, Any], ...]) -> Any:
    """Return the CUDA kernel for `function` with these constants. It is compiled at its first launch."""
    from numba import cuda

    key = function, key_of(constants)
    if key not in _variants:
        values = dict(constants)
        for name, value in constants:
            if isinstance(value, Inlined):
                values[name] = cuda.jit(device=True)(renamed(value.function, name, {}))
        _variants[key] = cuda.jit(renamed(function, "variant", values))
    return _variants[key]


def gpu_count() -> int:
    """Return the number of GPUs. None is opened, so that a process that only checks holds nothing on them."""
    if numba.config.ENABLE_CUDASIM:
        return 1
    try:
        import cupy
        import numba_cuda  # noqa: F401 (it takes the place of numba.cuda)
    except ImportError as error:
        raise InputError(f"`device='gpu'` needs shmbridge's gpu extra, with CuPy and numba-cuda: {error}") from None
    with _finding_a_gpu():
        return int(cupy.cuda.runtime.getDeviceCount())  # raises if there is none


def open_gpu(local_proc: int = 0) -> Gpu:
    """Open the GPU of the proc that has this number on its node. The procs of a node take its GPUs in turn."""
    number = local_proc % gpu_count()
    if numba.config.ENABLE_CUDASIM:
        return SimulatedGpu()
    import cupy
    from numba import cuda

    with _finding_a_gpu():
        card = cupy.cuda.Device(number)
        card.use()
        cuda.select_device(number)
        properties = cupy.cuda.runtime.getDeviceProperties(number)
    warnings.filterwarnings("ignore", "Grid size .* will likely result in GPU under-utilization")
    most_blocks = BLOCKS_PER_MULTIPROCESSOR * properties["multiProcessorCount"]
    return Gpu(cupy, properties["name"].decode(), card.pci_bus_id, most_blocks)


def release_gpu() -> None:
    """Give back the freed memory that CuPy keeps for this process, which other procs on the card may need."""
    if cupy := sys.modules.get("cupy"):
        gc.collect()  # solvers hold their arrays in cycles
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()


@contextmanager
def _finding_a_gpu() -> Iterator[None]:
    """Turn any error inside into a message that there is no usable GPU."""
    try:
        yield
    except Exception as error:  # each library has its own exception for a missing driver or device
        raise InputError(f"`device='gpu'` found no GPU that it can use: {error}") from None
