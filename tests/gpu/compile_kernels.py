"""Runs the solvers on host arrays, and compiles each kernel that they would launch to PTX. It needs no GPU."""

import sys
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import random_tensor
from numba import cuda
from numba.cuda import dispatcher
from numba.cuda.typing.typeof import typeof

import shmbridge as sb
from shmbridge.kernels.gpu import device, sparse
from shmbridge.tensor.losses import LOSSES, takes_parameter

compiled, HOPPER = {}, (9, 0)
dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=HOPPER)  # device functions ask for it


class Compiling(device.SimulatedGpu):
    block_threads = device.Gpu.block_threads

    def bind(self, function, _blocks, *arguments, **constants):
        def launch(*more):
            kernel, signature = (
                device.variant(function, tuple(constants.items())),
                tuple(map(typeof, arguments + more)),
            )
            if (kernel, signature) not in compiled:
                assert ".entry" in cuda.compile_ptx(kernel.py_func, signature, cc=HOPPER)[0]
                compiled[kernel, signature] = function.__name__

        return launch


device.open_gpu = lambda _: Compiling()
x = random_tensor((sparse.CHIP_BYTES, 4, 3), 30, values=np.ones)
losses = [f"{name}:0.5" if takes_parameter(name) else name for name in LOSSES if "truncated" not in name]
fits = [{"dtype": dtype, "method": method} for dtype in ("float32", "float64") for method in ("als", "apr", "gcp")]
for tensor, fit in [
    *((x, fit) for fit in fits),
    *((sb.as_tensor(np.ones((2, 2, 2))).to_sparse(), {"method": "gcp", "loss": loss}) for loss in losses),
]:
    with (
        suppress(sb.InputError, ZeroDivisionError),
        np.errstate(all="ignore"),
    ):  # no kernel runs, so the model means nothing
        sb.decompose(
            tensor, 16, device="gpu", max_iters=1, **fit, **{"epoch_iters": 1} if fit["method"] == "gcp" else {}
        )
with pytest.raises(sb.InputError, match="does not compile for a GPU"):
    sb.decompose(x, 2, device="gpu", loss=sb.Loss(lambda x, m: np.exp(m) - x * m, lambda x, m: np.exp(m) - x))
assert set(compiled.values()) == {"mttkrp", "predict", "weigh", "draw_entries", "draw_zeros", "adam"}
print(f"{len(compiled)} variants compiled on Python {sys.version.split()[0]} with numpy {np.__version__}")
