"""Compile each variant of a kernel on first use, and cache it safely.

Numba's own cache keeps all signatures of a function in one index file, on which procs race, and it misses changes in
other source files. So each variant becomes a function of its own, named by a digest of all that it depends on.
"""

import functools
import gc
import hashlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from shmbridge import kernels
from shmbridge.errors import InputError
from shmbridge.kernels.runtime.cache import CacheEntry
from shmbridge.kernels.runtime.pipeline import INLINED_OPTIONS, KERNEL_OPTIONS
from shmbridge.kernels.runtime.pipeline import helper as helper

log = logging.getLogger(__name__)

_compiling = threading.Lock()
_rehearsing = ContextVar("rehearsing", default=False)
_foreseen: dict[tuple["Kernel", Hashable], Callable[[], object]] = {}  # variants to compile, which have no caller yet


def constant() -> Any:
    """Declares a global that each call of a kernel sets by keyword. Numba refuses this stand-in."""
    return object()


class Inlined(NamedTuple):
    """A scalar function as a kernel's constant. Only one with a `name` that identifies its code is cached."""

    function: Callable[..., float]
    name: str | None


def key_of(constants: Iterable[tuple[str, Any]]) -> Hashable:
    """Equal for constants that compile to the same code."""
    return tuple((name, value.name or value if type(value) is Inlined else value) for name, value in constants)


@contextmanager
def rehearsal() -> Iterator[None]:
    """Inside, this thread's calls of kernels do nothing, but are noted as soon to come.

    Procs need the same kernels in the same order. One that would wait for another's compiles one of these meanwhile.
    """
    token = _rehearsing.set(True)
    try:
        yield
    finally:
        _rehearsing.reset(token)


def _work_ahead() -> None:
    if soon := list(_foreseen):
        _foreseen.pop(soon[0])()
        return
    with global_compiler_lock:
        cpu_target.target_context.refresh()  # the slow imports of a first compilation
    time.sleep(0.005)


class Kernel:
    """Call it as the function that it wraps. Keywords are compile-time constants, which replace its globals."""

    seconds_compiling = 0.0  # or loading from the cache, over all kernels

    def __init__(self, function: Any) -> None:
        self._function = function
        self._variants: dict[Hashable, Callable[..., Any]] = {}  # by fingerprint
        self._compiled: dict[Hashable, Callable[..., Any]] = {}  # by signature, which several fingerprints may share

    def __call__(self, *arguments: Any, **constants: Any) -> Any:
        if _rehearsing.get():
            return self._foresee(tuple(map(numba.typeof, arguments)), constants)
        return self._variant(arguments, constants)(*arguments)

    def bind(self, *arguments: Any, **constants: Any) -> Callable[[], Any]:
        """Compile now, for a call that will be repeated with the same arrays."""
        return functools.partial(self._variant(arguments, constants), *arguments)

    def _variant(self, arguments: tuple[Any, ...], constants: dict[str, Any]) -> Callable[..., Any]:
        key = _fingerprint(arguments), key_of(constants.items())
        if key not in self._variants:
            with _compiling, _without_collection():
                if key not in self._variants:
                    began = time.perf_counter()
                    self._variants[key] = self._compile_once(tuple(map(numba.typeof, arguments)), constants)
                    Kernel.seconds_compiling += time.perf_counter() - began
        return self._variants[key]

    def _foresee(self, signature: tuple[Any, ...], constants: dict[str, Any]) -> None:
        if (key := (signature, key_of(constants.items()))) not in self._compiled:
            _foreseen[self, key] = functools.partial(self._compile_once, signature, constants)

    def _compile_once(self, signature: tuple[Any, ...], constants: dict[str, Any]) -> Callable[..., Any]:
        if (key := (signature, key_of(constants.items()))) not in self._compiled:
            _foreseen.pop((self, key), None)
            self._compiled[key] = self._compile(signature, constants)
        return self._compiled[key]

    def _compile(self, signature: tuple[Any, ...], constants: dict[str, Any]) -> Any:
        if numba.config.DISABLE_JIT:
            raise InputError("NUMBA_DISABLE_JIT is set, but shmbridge's kernels run only when compiled; unset it")
        names = {name: value.name if isinstance(value, Inlined) else value for name, value in constants.items()}
        kernel = f"{self._function.__module__}.{self._function.__name__}"
        digest = hashlib.sha256(f"{_environment()} {kernel} {signature} {names}".encode()).hexdigest()[:20]
        values = {
            name: numba.njit(renamed(value.function, digest, {}), **INLINED_OPTIONS)
            if isinstance(value, Inlined)
            else value
            for name, value in constants.items()
        }
        variant = renamed(self._function, digest, values)
        # After an upgrade under this process, its code may be of either version, and must not pass for one.
        if None not in names.values() and kernels.source_digest() == kernels.DIGEST_AT_IMPORT:
            try:
                dispatcher = numba.njit(variant, cache=True, **KERNEL_OPTIONS)
                with CacheEntry(Path(dispatcher.stats.cache_path), digest, _work_ahead).in_use():
                    return self._build(dispatcher, signature)
            except (RuntimeError, OSError):
                log.debug("the kernel cache is read-only or full", exc_info=True)
        try:
            return self._build(numba.njit(variant, **KERNEL_OPTIONS), signature)
        except (numba.core.errors.NumbaError, numba.core.errors.UnsupportedBytecodeError, TypeError) as error:
            if None not in names.values():
                raise
            raise InputError("Numba cannot compile the loss: use only arithmetic and math on (x, m)") from error

    def _build(self, dispatcher: Any, signature: tuple[Any, ...]) -> Any:
        with _Loading(dispatcher.targetctx, self._function.__name__).installed():
            dispatcher.compile(signature)
        return dispatcher


@contextmanager
def _without_collection() -> Iterator[None]:
    """Numba makes so many objects that the search for garbage would take a fifth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Loading(numba.core.event.Listener):
    """Before it looks in its cache, Numba's `refresh` imports all that a compilation needs, which outlasts many fits.

    Cached code needs only the runtime, so the rest waits for the event that Numba sends when the cache misses.
    """

    def __init__(self, context: Any, name: str) -> None:
        self._context, self._name = context, name

    @contextmanager
    def installed(self) -> Iterator[None]:
        with global_compiler_lock, numba.core.event.install_listener("numba:compile", self):
            try:
                self._context.refresh = functools.partial(rtsys.initialize, self._context)
                yield
            finally:
                vars(self._context).pop("refresh", None)

    def on_start(self, event: Any) -> None:
        if vars(self._context).pop("refresh", None):
            self._context.refresh()
            log.info("compiling the kernel %s", self._name, extra={"transient": True})

    def on_end(self, event: Any) -> None:
        pass


def _fingerprint(values: tuple[Any, ...]) -> Any:
    """Tells Numba's types apart, much faster than `numba.typeof`."""
    return tuple(
        [
            (v.dtype, v.ndim, v.flags.num) if type(v) is np.ndarray else len(v) if type(v) is tuple else type(v)
            for v in values
        ]
    )


def renamed(function: Any, digest: str, constants: dict[str, Any]) -> Any:
    function = getattr(function, "py_func", function)  # a user may have jitted it already
    name = f"{function.__name__.strip('<>')}_{digest}"
    scope = function.__globals__ | constants
    copy = FunctionType(function.__code__, scope, name, function.__defaults__, function.__closure__)
    copy.__qualname__ = name
    return copy


@functools.cache
def _environment() -> str:
    """The kernels' sources and the processor, since nodes of different kinds share a home folder."""
    processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    target = numba.config.CPU_NAME, numba.config.CPU_FEATURES
    return f"{kernels.DIGEST_AT_IMPORT} {sys.implementation.cache_tag} {numba.__version__} {processor} {target}"
