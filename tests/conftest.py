import compileall
import ctypes
import os
import shutil
import signal
import subprocess
import sys

import hypothesis
import pytest
import reaper
from helpers import FLIGHTS, ROOT, Processes, segments

import shmbridge as sb
from shmbridge.bridge.sweep import sweep
from shmbridge.jobs.processes.own_programs import collect_seldom

if not os.path.exists("/dev/nvidiactl"):  # before Numba is imported
    os.environ.setdefault("NUMBA_ENABLE_CUDASIM", "1")

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=100)
hypothesis.settings.load_profile("quick")


CLONE_NEWNS = 0x20000
# `make test-system` has the tests that start programs through the fixture `processes`, and all that are named here.
SYSTEM = (
    "tests/interop/",
    "tests/jobs/processes/",
    "tests/jobs/test_at_scale.py",
    "tests/jobs/test_many_procs.py",
    "tests/jobs/test_slurm.py",
    "tests/jobs/test_two_nodes.py",
    "tests/kernels/runtime/test_cache.py",
    "tests/solvers/methods/tucker/test_across_procs.py",
)
# This one stays in `make test`, which then shows whether an installation can run on several procs.
HEADLINE = "tests/cli/test_commands.py::test_the_headline_command"


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Tests watch and sweep /dev/shm, so they run side by side only where each worker can mount its own."""
    trial = ["unshare", "--mount", "mount", "-t", "tmpfs", "tmpfs", "/dev/shm"]
    return 3 if shutil.which("unshare") and subprocess.run(trial, capture_output=True).returncode == 0 else 0


def pytest_configure(config):
    compileall.compile_dir(ROOT / "shmbridge", quiet=2)  # hundreds of processes import it, and may not write bytecode
    collect_seldom()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its threads spin while each of them starts
    if hasattr(config, "workerinput"):
        if ctypes.CDLL(None).unshare(CLONE_NEWNS):
            raise pytest.UsageError("parallel workers need mount namespaces; use -n auto")
        subprocess.run("mount --make-rprivate / && mount -t tmpfs tmpfs /dev/shm", shell=True, check=True)
        # The workers share the cores, so a proc that waits must soon give up its own.
        os.environ["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"
        os.environ["MPIR_CVAR_CH4_PROGRESS_THROTTLE"] = "1"
        os.environ["MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT"] = "16"


def pytest_itemcollected(item):
    starts_programs = "processes" in item.fixturenames and item.nodeid != HEADLINE
    if starts_programs or item.nodeid.startswith(SYSTEM):
        item.add_marker("system")


@pytest.fixture(scope="session", autouse=True)
def default_signals():
    """Children begin with every signal at its default, also under nohup or in a background job.

    They would inherit a signal that is ignored or blocked. A handler that does nothing stays with this process.
    """
    for number in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


@pytest.fixture(scope="session", autouse=True)
def no_orphans():
    """Whatever the tests started ends with this process, even if it is killed."""
    mark = reaper.new_mark()
    command = [sys.executable, "-S", reaper.__file__, str(os.getpid()), mark]
    with subprocess.Popen(command, start_new_session=True) as watcher:
        os.environ[mark] = ""
        yield
        reaper.kill_marked(mark)
        watcher.kill()


def kill_on_timeout(mark):
    """Have pytest-timeout's alarm kill the test's processes first, or the test could wait for them as it unwinds."""
    fail = signal.getsignal(signal.SIGALRM)

    def kill_and_fail(*arguments):
        reaper.kill_marked(mark)
        fail(*arguments)

    if callable(fail):
        signal.signal(signal.SIGALRM, kill_and_fail)


@pytest.fixture(autouse=True)
def no_leaks(tmp_path, monkeypatch):
    """Every test runs in its own folder, and must leave /dev/shm as it found it. Its processes end with it."""
    monkeypatch.chdir(tmp_path)
    mark = reaper.new_mark()
    monkeypatch.setenv(mark, "")
    kill_on_timeout(mark)
    before = segments()
    yield
    reaper.kill_marked(mark)
    left = segments() - before
    sweep()
    assert not left


@pytest.fixture
def processes(no_leaks):
    with Processes() as started:
        yield started


@pytest.fixture(scope="session")
def flights():
    return sb.read(FLIGHTS)


@pytest.fixture
def as_root():
    if os.geteuid():
        pytest.skip("needs root")
