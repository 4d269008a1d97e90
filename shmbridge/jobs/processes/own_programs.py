"""Set up the process of one of shmbridge's own programs, in ways that a library must not impose on its caller."""

import atexit
import ctypes
import gc
import os
import signal
import threading
import time

from shmbridge.parallel.launchers import launch

SAVE_SECONDS = 30.0  # from SIGTERM to SIGKILL, which is the time that a program has to write a checkpoint

# Python looks for garbage after this many allocations. Its default of a few hundred would look all through start-up.
_ALLOCATIONS_PER_COLLECTION = 100_000

_PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>: sets the signal that a process gets when its parent dies
_prctl = ctypes.CDLL(None).prctl


def die_with_launcher(number: int = signal.SIGKILL) -> None:
    """Have Linux send the signal `number` to this proc when its MPI launcher dies. Some launchers leave procs alive."""
    if launch().may_have_peers:
        _prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)


def stop_with_launcher() -> None:
    """End this proc when its MPI launcher dies, but leave it time to save its model.

    The proc gets SIGTERM at once. It gets SIGKILL after SAVE_SECONDS, since it may be waiting for procs that are gone.
    """
    if launch().may_have_peers:
        die_with_launcher(signal.SIGTERM)
        threading.Thread(target=_die_once_orphaned, args=[os.getppid()], daemon=True).start()


def _die_once_orphaned(launcher_pid: int) -> None:
    while os.getppid() == launcher_pid:
        time.sleep(1)
    time.sleep(SAVE_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


def collect_seldom() -> None:
    """Make the garbage collector run seldom, and spare it the objects that are left at exit.

    Numba loads many objects that stay for good, and looking for garbage among them slows the start and the exit.
    """
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)
