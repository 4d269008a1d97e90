"""Tensors to test with, and real processes to run."""

import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path

import numpy as np
import pytest
from reaper import kill_marked, marked, new_mark

import shmbridge as sb
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.parallel.stripes import Striped
from shmbridge.solvers.request.requests import checked_settings, options_for

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
IMPORTS = f"{ROOT}:{ROOT / 'tests'}"  # this checkout, even if another is installed
PROGRAMS = ROOT / "tests" / "programs"
FLIGHTS = ROOT / "examples" / "data" / "flights-3d.tns.gz"
FLIGHTS_TABLE = ROOT / "examples" / "data" / "flights.csv.gz"
PROTOCOL = (ROOT / "docs" / "protocol.md").read_text()
BIN = Path(sys.executable).parent
SHMBRIDGE = [sys.executable, "-m", "shmbridge"]
TOYS = [sys.executable, "-m", "toys"]  # the same, with a toy method, family and reader
FOREVER = ["--tol", "0", "--max-iters", "100000000"]
PATIENCE = 280  # far beyond any honest run: it turns a hang into a failure, and is not a test of speed


def mpiexec(procs):
    """Set SHMBRIDGE_MPIEXEC to test under another MPI."""
    return [*shlex.split(os.environ.get("SHMBRIDGE_MPIEXEC", str(BIN / "mpiexec"))), "-n", str(procs)]


def mpi_compiler(name):
    return shutil.which(name, path=BIN) or shutil.which(name)


def needs(*programs):
    if absent := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {absent[0]}")


def program(name, *arguments):
    return [sys.executable, PROGRAMS / f"{name}.py", *arguments]


def documented_fields(record):
    """The offset, element type, count and name in each row of one of the protocol's tables."""
    section = PROTOCOL.split(f"### {record}\n")[1].split("\n#")[0]
    return re.findall(r"\| (\d+) \| `(\w+)(?:\[(\d+)\])?` \| `(\w+)`", section)


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip(f"../shared/{name} is absent")
    return SHARED / name


def random_tensor(shape, nnz, seed=0, values=None):
    random = np.random.default_rng(seed)
    coords = np.unique([random.integers(length, size=nnz) for length in shape], axis=1)
    return sb.SparseTensor(coords, (values or random.random)(coords.shape[1]), shape)


def from_dense(array):
    return sb.SparseTensor(np.nonzero(array), array[np.nonzero(array)], array.shape)


def random_model(shape, rank, seed=0):
    random = np.random.default_rng(seed)
    return sb.Model(np.ones(rank), [random.random((length, rank)) for length in shape])


def stacked(shape, rank, dtype=np.float64):
    """Random factors as the kernels take them: the stack, each mode's view of it, and each mode's first row."""
    from shmbridge.kernels.cpu.basics.matrices import padded, zeros

    offsets = np.cumsum([0, *shape]).tolist()
    stack = zeros((offsets[-1], padded(rank)), dtype)
    stack[:, :rank] = np.random.default_rng(1).normal(size=(offsets[-1], rank))
    return stack, np.split(stack, offsets[1:-1]), tuple(offsets[:-1])


TWO_BOXES = [[(0, 4), (0, 3), (0, 3)], [(4, 8), (3, 6), (3, 7)]]


def options_of(**settings):
    return options_for(checked_settings(settings))


@contextmanager
def solver_of(x, guess=None, **settings):
    """A method's solver, to look into or to drive by hand. `x` may be a tensor that is already distributed."""
    from shmbridge.solvers.core.engines import open_engine  # these load Numba
    from shmbridge.solvers.core.task.solver import Task, solver_for

    tensor = x if isinstance(x, DistributedTensor) else DistributedTensor.alone(sb.as_tensor(x))
    options = options_of(**{"rank": guess and guess.rank} | settings)
    with Threads(options.threads or 1) as threads, open_engine(options.device, tensor.team, threads) as engine:
        yield solver_for(Task(tensor, options, engine, Striped.of(guess, tensor.team)))


def two_box_tensor():
    """8 x 6 x 7, with counts only inside TWO_BOXES."""
    array, random = np.zeros((8, 6, 7)), np.random.default_rng(0)
    for box in TWO_BOXES:
        block = array[tuple(slice(*mode) for mode in box)]
        block[:] = random.poisson(1.5, block.shape)
    return from_dense(array)


def very_sparse_counts():
    """50,000 events in 2.4e12 cells, and the model that they were drawn from."""
    random, shape = np.random.default_rng(0), (300,) * 5
    truth = sb.Model([20_000, 17_000, 13_000], [random.dirichlet([0.02] * length, 3).T for length in shape])
    events = [[random.choice(len(f), int(w), p=f[:, r]) for f in truth.factors] for r, w in enumerate(truth.weights)]
    return sb.SparseTensor(np.hstack(events), np.ones(50_000), shape), truth


def arrived(x):
    """An attached tensor's parts on this proc, as one 0-based tensor."""
    coords = np.hstack([part.coords.astype(np.int64) - x.base for part in x.parts])
    assert coords.shape[1] == x.nnz
    return sb.SparseTensor(coords, np.hstack([part.values for part in x.parts]), x.shape)


def is_same_tensor(a, b):
    return a.shape == b.shape and np.array_equal(a.coords, b.coords) and np.array_equal(a.values, b.values)


def printed_fits(process):
    """What the example producers computed from the models that they got."""
    return [float(fit) for fit in re.findall(r"rank \d+, fit (\S+)", process.stdout)]


def segments():
    return {name for name in os.listdir("/dev/shm") if name.startswith("shmbridge-")}


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


class Process:
    """A command whose output goes to files, and whose descendants are known by a mark in their environment."""

    def __init__(self, command, env=None):
        self._mark = new_mark()
        self._files = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115 (closed in `end`)
        self.popen = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, "PYTHONPATH": IMPORTS, "PYTHONUNBUFFERED": "1", self._mark: "", **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=self._files[0],
            stderr=self._files[1],
        )
        self.pid = self.popen.pid

    def _text(self, number):
        return os.pread(self._files[number].fileno(), 1 << 26, 0).decode(errors="replace")

    stdout = property(lambda self: self._text(0))
    stderr = property(lambda self: self._text(1))
    status = property(lambda self: self.popen.poll())

    def says(self, text):
        wait_until(lambda: self.status is not None or text in self.stdout + self.stderr, repr(text))
        assert text in self.stdout + self.stderr, self.stderr
        return self

    def finish(self, expected=None):
        """Wait for it and for every process that it started."""
        self.popen.wait(PATIENCE)
        wait_until(lambda: not self.family(), "its descendants to end")
        assert expected is None or self.status == expected, self.stderr
        return self

    def family(self):
        return marked(self._mark)

    def procs(self):
        """Its descendants that are Python programs."""
        found = []
        for pid in self.family():
            with suppress(OSError):  # it has just ended
                found += [pid] * (pid != self.pid and os.path.samefile(f"/proc/{pid}/exe", sys.executable))
        return found

    def signal(self, number):
        self.popen.send_signal(number)
        return self

    def end(self):
        kill_marked(self._mark)
        self.finish()
        for file in self._files:
            file.close()


class Processes(list):
    """Ends whatever a test started and left running."""

    def start(self, *command, env=None):
        self.append(Process(command, env))
        return self[-1]

    def run(self, *command, status=0, env=None):
        return self.start(*command, env=env).finish(status)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self:
            process.end()


def in_process(*words):
    """A command without the cost of a new interpreter, for those that start no process. Its errors are raised."""
    from shmbridge.cli.main import app

    with redirect_stdout(io.StringIO()) as out:
        app(list(map(str, words)), standalone_mode=False)
    return out.getvalue()


def planted(shape, rank, seed=0, draw="normal"):
    """A model with weights of one size."""
    random = np.random.default_rng(seed)
    sample = {"normal": random.normal, "sparse": lambda size: random.gamma(0.5, size=size)}[draw]
    return sb.Model(np.ones(rank), [sample(size=(length, rank)) for length in shape])


def listed(array, keep):
    """The cells of `keep` as stored entries, zeros included."""
    return sb.SparseTensor(np.nonzero(keep), array[keep], array.shape)


def planted_tucker(shape, rank, seed=0, decay=1.0):
    """A dense array with these hierarchical ranks. Each further vector of a basis is `decay` times the last."""
    random = np.random.default_rng(seed)

    def basis(lengths, columns):
        if len(lengths) == 1:
            return random.normal(size=(lengths[0], columns))
        half = (len(lengths) + 1) // 2
        left, right = (basis(side, rank) * decay ** np.arange(rank) for side in (lengths[:half], lengths[half:]))
        return np.einsum(
            "ia,jb,abr->ijr", left, right, random.normal(size=(rank, rank, columns)), optimize=True
        ).reshape(-1, columns)

    return basis(shape, 1).reshape(shape)


def random_tucker(shape, ranks, seed=0, filled=1.0):
    """Only about the share `filled` of each factor's rows is not zero."""
    random = np.random.default_rng(seed)
    factors = [
        random.normal(size=size) * (random.random((size[0], 1)) < filled) for size in zip(shape, ranks, strict=True)
    ]
    return sb.TuckerModel(random.normal(size=ranks), factors)


def relative_error(array, rebuilt):
    return np.linalg.norm(array - rebuilt) / np.linalg.norm(array)


def answer_dense_example(producer):
    """Check what the C or Chapel example publishes, and the errors that it computes from the replies."""
    i, j, k = np.indices((30, 12, 20))
    with sb.attach("x.meta", timeout=30) as x:
        assert x.is_dense and np.array_equal(x[i, j, k], 1 / (1 + i + 2 * j + 3 * k))
        x.reply(cp := sb.decompose(x))
        x.next_round()
        x.reply(ht := sb.decompose(x))
        x.next_round()
        x.reply(tucker := sb.decompose(x))
    errors = [float(error) for error in re.findall(r"(?:cp|ht|tucker): error (\S+)", producer.finish(0).stdout)]
    assert errors == pytest.approx([1 - cp.fit, ht.error, tucker.error], rel=1e-4)
    assert ht.error < 1e-8 and tucker.ranks == (4, 2, 3)
    return ht


@contextmanager
def served(processes, procs, name="fit_each"):
    """Yields a function from a tensor, its partition and fit settings to a model."""
    with sb.Publication("x.meta") as shared:
        consumer = processes.start(*mpiexec(procs), *program(name, "x.meta"))

        def fit(x, layout, **settings):
            shared.load(x, **layout)
            shared.ask(**settings)
            return shared.wait(give_up=lambda: consumer.status is not None and AssertionError(consumer.stderr))

        yield fit
    consumer.finish(0)


def in_own_mounts(setup):
    """A command prefix that runs `setup` in a private mount namespace first."""
    prefix = ["unshare", "--mount", "--propagation", "private", "sh", "-c", f'{setup} && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces cannot be made here")
    return prefix
