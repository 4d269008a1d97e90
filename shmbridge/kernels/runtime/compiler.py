"""Compile each variant of a kernel on first use, and cache it safely.

A variant is a kernel for one combination of argument types and compile-time constants. Numba's own cache keeps all
signatures of a function in one index file, on which procs race, and it misses changes in other source files. So each
variant becomes a function of its own, named by a digest of all that it depends on.
"""

import functools
import gc
import logging
import sys
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import numba
import numpy as np
from llvmlite import binding
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from shmbridge.errors import InputError
from shmbridge.kernels.runtime import pipeline, stages
from shmbridge.kernels.runtime.cache import CacheEntry
from shmbridge.kernels.runtime.digest import UnknownValueError, digest_of
from shmbridge.kernels.runtime.pipeline import Inlined as Inlined
from shmbridge.kernels.runtime.pipeline import helper as helper

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.005  # between looks at a variant that another proc is compiling

_compiling = threading.Lock()
_rehearsing = ContextVar("rehearsing", default=False)
_foreseen: dict[tuple["Kernel", Hashable], Callable[[], object]] = {}  # variants to compile, which have no caller yet


def constant() -> Any:
    """Declare a global that each call of a kernel sets by keyword. Numba refuses the stand-in that is returned."""
    return object()


def key_of(constants: Iterable[tuple[str, Any]]) -> Hashable:
    """Return a key that is equal, within this process, for constants that compile to the same code."""
    return tuple((name, (value.name or value) if type(value) is Inlined else value) for name, value in constants)


@contextmanager
def rehearsal() -> Iterator[None]:
    """Note this thread's calls of kernels as soon to come, and do not run them.

    Procs need the same kernels in the same order. A proc that would wait for another to compile one compiles a noted
    kernel meanwhile.
    """
    token = _rehearsing.set(True)
    try:
        yield
    finally:
        _rehearsing.reset(token)


def _work_ahead() -> None:
    """Use the time in which another proc compiles the variant that this one needs."""
    if soon := list(_foreseen):
        compile_next = _foreseen.pop(soon[0])
        compile_next()
        return
    with global_compiler_lock:
        cpu_target.target_context.refresh()  # the slow imports of a first compilation
    time.sleep(_POLL_SECONDS)


class Kernel:
    """A kernel is called like the function that it wraps. Keywords are compile-time constants that replace globals."""

    seconds_compiling = 0.0  # or loading from the cache, over all kernels

    def __init__(self, function: Any) -> None:
        self._function = function
        # Each key is slower to compute than the one before, and several of one kind may lead to one of the next.
        self._by_fingerprint: dict[Hashable, Callable[..., Any]] = {}
        self._by_signature: dict[Hashable, Callable[..., Any]] = {}
        self._by_digest: dict[str, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any, **constants: Any) -> Any:
        if _rehearsing.get():
            return self._foresee(_signature(arguments), constants)
        return self._variant(arguments, constants)(*arguments)

    def bind(self, *arguments: Any, **constants: Any) -> Callable[[], Any]:
        """Compile now, and return a call that can be repeated with the same arrays and no look-up."""
        return functools.partial(self._variant(arguments, constants), *arguments)

    def _variant(self, arguments: tuple[Any, ...], constants: dict[str, Any]) -> Callable[..., Any]:
        key = _fingerprint(arguments), key_of(constants.items())
        if key not in self._by_fingerprint:
            with _compiling, _without_garbage_collection():
                if key not in self._by_fingerprint:
                    began = time.perf_counter()
                    self._by_fingerprint[key] = self._compile_once(_signature(arguments), constants)
                    Kernel.seconds_compiling += time.perf_counter() - began
        return self._by_fingerprint[key]

    def _foresee(self, signature: tuple[Any, ...], constants: dict[str, Any]) -> None:
        key = signature, key_of(constants.items())
        if key not in self._by_signature:
            _foreseen[self, key] = functools.partial(self._compile_once, signature, constants)

    def _compile_once(self, signature: tuple[Any, ...], constants: dict[str, Any]) -> Callable[..., Any]:
        key = signature, key_of(constants.items())
        if key not in self._by_signature:
            _foreseen.pop((self, key), None)
            self._by_signature[key] = self._compile(signature, constants)
        return self._by_signature[key]

    def _compile(self, signature: tuple[Any, ...], constants: dict[str, Any]) -> Callable[..., Any]:
        if numba.config.DISABLE_JIT:
            raise InputError("NUMBA_DISABLE_JIT is set, but shmbridge's kernels run only when compiled; unset it")
        if any(isinstance(value, Inlined) and value.name is None for value in constants.values()):
            return self._compile_with_users_function(signature, constants)
        try:
            digest = self.digest(signature, constants)
        except UnknownValueError:
            log.debug("the kernel %s cannot be cached", self._function.__name__, exc_info=True)
            return self._compile_uncached(signature, constants)
        if digest not in self._by_digest:
            self._by_digest[digest] = self._compile_cached(signature, constants, digest)
        return self._by_digest[digest]

    def digest(self, signature: tuple[Any, ...], constants: dict[str, Any]) -> str:
        """Return the name of a variant in the cache. Constants that the kernel does not use leave it unchanged."""
        values = {name: value.function if isinstance(value, Inlined) else value for name, value in constants.items()}
        return digest_of(_environment(), str(signature), pipeline.renamed(self._function, "", values))

    def _compile_cached(self, signature: tuple[Any, ...], constants: dict[str, Any], digest: str) -> Callable[..., Any]:
        try:
            dispatcher = pipeline.new_dispatcher(self._function, digest, constants)
            dispatcher._cache = CacheEntry(dispatcher.py_func, digest, _work_ahead)
            with dispatcher._cache.in_use():
                return self._build(dispatcher, signature)
        except (RuntimeError, OSError):
            log.debug("the kernel cache is read-only or full", exc_info=True)
        return self._compile_uncached(signature, constants)

    def _compile_uncached(self, signature: tuple[Any, ...], constants: dict[str, Any]) -> Callable[..., Any]:
        return self._build(pipeline.new_dispatcher(self._function, "uncached", constants), signature)

    def _compile_with_users_function(self, signature: tuple[Any, ...], constants: dict[str, Any]) -> Callable[..., Any]:
        try:
            return self._compile_uncached(signature, constants)
        except (numba.core.errors.NumbaError, numba.core.errors.UnsupportedBytecodeError, TypeError) as error:
            raise InputError("Numba cannot compile the loss: use only arithmetic and math on (x, m)") from error

    def _build(self, dispatcher: Any, signature: tuple[Any, ...]) -> Callable[..., Any]:
        with _DeferredImports(dispatcher.targetctx, self._function.__name__).installed():
            dispatcher.compile(signature)
        return cast(Callable[..., Any], dispatcher)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the collector. Numba makes so many objects that the search for garbage would take a fifth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _DeferredImports(numba.core.event.Listener):
    """This listener puts off the imports that only a compilation needs, which take longer than many fits.

    Numba's `refresh` makes them before it looks in its cache. Cached code needs only Numba's runtime, so the rest
    waits for the event that Numba sends when the cache misses.
    """

    def __init__(self, context: Any, kernel_name: str) -> None:
        self._context = context
        self._kernel_name = kernel_name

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
            log.info("compiling the kernel %s", self._kernel_name, extra={"transient": True})

    def on_end(self, event: Any) -> None:
        pass


def _signature(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(map(numba.typeof, arguments))


def _fingerprint(arguments: tuple[Any, ...]) -> Hashable:
    """Return a key that tells apart arguments of different Numba types, much faster than `numba.typeof` does."""
    parts: list[object] = []
    for argument in arguments:
        kind = type(argument)
        if kind is np.ndarray:
            parts.append((argument.dtype, argument.ndim, argument.flags.num))
        elif kind is tuple:
            parts.append(len(argument))
        else:
            parts.append(kind)
    return tuple(parts)


@functools.cache
def _environment() -> str:
    """Describe what shapes every kernel. The processor counts, since nodes of different kinds share a home folder."""
    config = numba.config
    versions = sys.implementation.cache_tag, numba.__version__
    processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    settings = config.CPU_NAME, config.CPU_FEATURES, config.OPT, config.BOUNDSCHECK
    return f"{digest_of(pipeline.MODULE_CODE, stages.MODULE_CODE)} {versions} {processor} {settings}"
