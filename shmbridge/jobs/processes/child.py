"""A child process with a process group of its own, whose output is read line by line."""

import atexit
import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from shmbridge.errors import InputError
from shmbridge.jobs.processes.fork import Fork
from shmbridge.parallel.launchers import launch
from shmbridge.polling import Patience

SAVE_SECONDS = 30.0  # after SIGTERM, for a checkpoint

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl

_END_GROUP = """
kill -TERM 0
naps=%d
while kill -0 $child; do
    [ $((naps -= 1)) -ge 0 ] || kill -KILL 0
    sleep 0.1
done"""

OnLine = Callable[[str], None]


def die_with_launcher(number: int = signal.SIGKILL) -> None:
    """Some MPI launchers' procs would outlive them."""
    if launch().may_have_peers:
        _prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)


def stop_with_launcher() -> None:
    """As `die_with_launcher`, with time to save. The other procs may be gone, and never answer."""

    def end_if_orphaned(launcher: int) -> None:
        while os.getppid() == launcher:
            time.sleep(1)
        time.sleep(SAVE_SECONDS)
        os.kill(os.getpid(), signal.SIGKILL)

    if launch().may_have_peers:
        die_with_launcher(signal.SIGTERM)
        threading.Thread(target=end_if_orphaned, args=[os.getppid()], daemon=True).start()


def collect_seldom() -> None:
    """For our own programs: Numba loads many objects that stay, and seeking garbage in them slows start and exit."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


class Child:
    """Its own process group keeps the terminal's Ctrl-C from it, so that the parent can end things in order.

    A shell leads the group. It keeps the group's number from being reused, and if this process is killed it sees its
    input close; with a `tether`, it then sends SIGTERM to the group, grandchildren included, and SIGKILL once the child
    has had that many seconds.
    """

    def __init__(
        self,
        command: Sequence[str] | Callable[[], int],
        env: Mapping[str, str],
        on_stdout: OnLine,
        on_stderr: OnLine,
        tether: float | None = None,
        lingers: bool = False,
    ) -> None:
        """A `command` that is a function runs in a copy of this process.

        One that `lingers` is a launcher, which is not waited for once it has no children.
        """
        self._lingers = lingers
        script = "trap '' INT TERM; read child; read line" + ("" if tether is None else _END_GROUP % (10 * tether))
        quiet = subprocess.DEVNULL
        self._leader = subprocess.Popen(
            ["/bin/sh", "-c", script], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
        )
        try:
            self._process = _start(command, env, self._leader.pid)
        except InputError:
            self._leader.communicate()
            raise
        assert self._leader.stdin
        os.write(self._leader.stdin.fileno(), b"%d\n" % self._process.pid)
        streams = (self._process.stdout, on_stdout), (self._process.stderr, on_stderr)
        self._readers = [threading.Thread(target=_read_lines, args=stream, daemon=True) for stream in streams]
        for reader in self._readers:
            reader.start()

    @property
    def status(self) -> int | None:
        return self._process.poll()

    def ends_within(self, seconds: float) -> bool:
        patience = Patience(seconds)
        while self.status is None and not patience.spent:
            self._nap(patience)
        return self.status is not None

    def signal(self, number: int) -> None:
        if self._leader.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._leader.pid, number)
        if self.status is None and os.getpgid(self._process.pid) != self._leader.pid:  # it left, as `timeout` does
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def stop(self, grace: float, number: int, more_grace: float) -> None:
        """Let it end by itself, then ask with the signal `number`, then kill all that is left of its group.

        A wrapper such as a shell ends at once, so the second wait is for the whole group.
        """
        try:
            if not self.ends_within(grace) or self._has_members():
                self.signal(number)
                self._await_group(more_grace)
        finally:
            self.signal(signal.SIGKILL)
            self._process.wait()
            self._await_group(1)
            self._leader.communicate()
            for reader in self._readers:
                reader.join(1)  # a stray grandchild may keep the pipe open

    def _await_group(self, seconds: float) -> None:
        patience = Patience(seconds)
        while (self.status is None or self._has_members()) and not patience.spent:
            self._nap(patience)

    def _nap(self, patience: Patience) -> None:
        if self._lingers and self.status is None and _is_childless(self._process.pid):
            self.signal(signal.SIGKILL)
        patience.nap()

    def _has_members(self) -> bool:
        """Whether any process but the leader still runs in the group."""
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with suppress(OSError):  # it has just ended
                if os.getpgid(pid) == self._leader.pid != pid and not _is_zombie(pid):
                    return True
        return False


def _start(
    command: Sequence[str] | Callable[[], int], env: Mapping[str, str], group: int
) -> subprocess.Popen[str] | Fork:
    try:
        if callable(command):
            return Fork(command, env, group)
        pipe, nothing = subprocess.PIPE, subprocess.DEVNULL
        return subprocess.Popen(
            command, env=env, stdin=nothing, stdout=pipe, stderr=pipe, errors="replace", process_group=group
        )
    except OSError as error:
        program = sys.executable if callable(command) else command[0]
        raise InputError(f"cannot start {program}: {error.strerror}") from None


def _is_childless(pid: int) -> bool:
    with suppress(OSError):  # a kernel built without this file
        return not Path(f"/proc/{pid}/task/{pid}/children").read_text()
    return False


def _is_zombie(pid: int) -> bool:
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"Z"


def describe_status(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"


def _read_lines(stream: IO[str], on_line: OnLine) -> None:
    with stream:
        for line in stream:
            with suppress(OSError):  # our own output was closed; keep draining, or the child would block
                on_line(line.rstrip("\n"))
