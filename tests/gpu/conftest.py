"""Without a GPU these tests run in Numba's simulator, on arrays that refuse to mix with the host's as CuPy's do."""

import sys
from functools import wraps

import numba
import numpy as np
import pytest

from shmbridge.kernels.gpu.device import SimulatedGpu


class OnDevice(np.ndarray):
    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return on_device(getattr(ufunc, method))(*inputs, **options)

    def __array_function__(self, function, _types, arguments, options):
        return on_device(function)(*arguments, **options)

    def __setitem__(self, key, value):
        plain(self)[plain(key)] = plain(value)

    def __getitem__(self, key):
        return marked(plain(self)[plain(key)])


def plain(value):
    assert not (type(value) is np.ndarray and value.ndim), "an array of the host's reached the device"
    if isinstance(value, list | tuple):
        return tuple(map(plain, value)) if isinstance(value, tuple) else list(map(plain, value))
    return value.view(np.ndarray) if isinstance(value, OnDevice) else value


def marked(value):
    if isinstance(value, tuple):
        return tuple(map(marked, value))
    return np.asarray(value).view(OnDevice) if isinstance(value, np.ndarray | np.generic) else value


def on_device(function):
    @wraps(function)
    def checked(*arguments, **options):
        return marked(function(*plain(arguments), **{name: plain(value) for name, value in options.items()}))

    return checked


class Library:
    """numpy, for device arrays only."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        found = getattr(self._module, name)
        return Library(found) if name in ("linalg", "add") else on_device(found)


@pytest.fixture(autouse=True)
def strict_simulator(monkeypatch):
    if not numba.config.ENABLE_CUDASIM:
        yield
        return
    begin, bind = SimulatedGpu.__init__, SimulatedGpu.bind

    def download(_, array):
        assert isinstance(array, OnDevice), "only device arrays can be downloaded"
        return plain(array).copy()

    def upload(_, array):
        assert type(array) is np.ndarray, "only host arrays can be uploaded"
        return marked(array.copy("A"))

    monkeypatch.setattr(SimulatedGpu, "__init__", lambda gpu: begin(gpu) or setattr(gpu, "xp", Library(np)))
    monkeypatch.setattr(SimulatedGpu, "upload", upload)
    monkeypatch.setattr(SimulatedGpu, "download", download)
    monkeypatch.setattr(
        SimulatedGpu, "bind", lambda gpu, f, n, *a, **constants: bind(gpu, f, n, *plain(a), **constants)
    )
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # the simulator polls its threads
    yield
    sys.setswitchinterval(interval)
