"""Run a child process in a process group of its own, read its output line by line, and end all of that group."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from shmbridge.errors import InputError
from shmbridge.jobs.processes.fork import Fork
from shmbridge.polling import Poller

# The shell that leads a child's group runs this. It reads the child's process id, and then blocks until its input
# closes, which happens when the parent closes it or dies.
_AWAIT_PARENTS_END = "trap '' INT TERM; read child; read line"

# The shell may go on with this. It sends SIGTERM to its group, and SIGKILL if the child outlasts so many naps.
_END_GROUP = """
kill -TERM 0
naps=%d
while kill -0 $child; do
    [ $((naps -= 1)) -ge 0 ] || kill -KILL 0
    sleep 0.1
done"""
_NAPS_PER_SECOND = 10  # to match the script's `sleep`

_SECONDS_TO_DIE = 1  # after SIGKILL, for the processes to vanish and their pipes to close; they rarely need any

Program = Sequence[str] | Callable[[], int]  # a command line, or a function that returns an exit status
OnLine = Callable[[str], None]


class Child:
    """A Child is a running program, together with any processes that it starts.

    It has a process group of its own. That keeps the terminal's Ctrl-C from it, so the parent can end things in order.

    A shell leads the group, and keeps the group's number from being reused. The shell also notices if the parent is
    killed, because its input then closes.
    """

    def __init__(
        self,
        program: Program,
        env: Mapping[str, str],
        on_stdout: OnLine,
        on_stderr: OnLine,
        orphan_seconds: float | None = None,
        lingers: bool = False,
    ) -> None:
        """Start `program`. If it is a function, it runs in a fork of this process.

        Two threads pass each line of its output to `on_stdout` or `on_stderr`.

        With `orphan_seconds`, the group does not outlive this process. If this process is killed, the whole group gets
        SIGTERM, and then SIGKILL if the program is still running after that many seconds.

        A program that `lingers` is a launcher that is slow to exit. It is not waited for once it has no children.
        """
        self._lingers = lingers
        self._leader = _start_leader(orphan_seconds)
        try:
            self._process = _start(program, env, self._leader.pid)
        except InputError:
            self._leader.communicate()  # This closes its input, and waits for it to end.
            raise
        assert self._leader.stdin
        os.write(self._leader.stdin.fileno(), b"%d\n" % self._process.pid)
        self._readers = [
            threading.Thread(target=_read_lines, args=(self._process.stdout, on_stdout), daemon=True),
            threading.Thread(target=_read_lines, args=(self._process.stderr, on_stderr), daemon=True),
        ]
        for reader in self._readers:
            reader.start()

    @property
    def status(self) -> int | None:
        """Return the program's exit status, or None while it runs. A program that signal N killed has status -N."""
        return self._process.poll()

    def ends_within(self, seconds: float) -> bool:
        """Wait up to so many `seconds` for the program to end, and tell whether it has."""
        poller = Poller(seconds)
        while self.status is None and not poller.timed_out:
            self._nap(poller)
        return self.status is not None

    def signal(self, number: int) -> None:
        """Send a signal to the program and to all processes of its group."""
        if self._leader.returncode is None:  # Otherwise the group's number may belong to others by now.
            with suppress(ProcessLookupError):
                os.killpg(self._leader.pid, number)
        # Some programs, such as `timeout`, leave the group to lead one of their own.
        if self.status is None and os.getpgid(self._process.pid) != self._leader.pid:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def stop(self, number: int, *, wait_before: float, wait_after: float) -> None:
        """End the program and all that is left of its group.

        The program has `wait_before` seconds to end by itself. Then the group gets the signal `number`, and
        `wait_after` seconds later SIGKILL. That second wait is for the whole group, because a wrapper such as a shell
        ends at once.
        """
        try:
            if not self.ends_within(wait_before) or self._group_has_members():
                self.signal(number)
                self._await_group(wait_after)
        finally:
            self.signal(signal.SIGKILL)
            self._process.wait()
            self._await_group(_SECONDS_TO_DIE)
            self._leader.communicate()
            for reader in self._readers:
                reader.join(_SECONDS_TO_DIE)  # A grandchild that left the group may keep the pipe open for ever.

    def _await_group(self, seconds: float) -> None:
        """Wait up to so many `seconds` for the program and the other members of its group to end."""
        poller = Poller(seconds)
        while (self.status is None or self._group_has_members()) and not poller.timed_out:
            self._nap(poller)

    def _nap(self, poller: Poller) -> None:
        """Sleep between two polls. First kill a launcher that lingers although its procs have ended."""
        if self._lingers and self.status is None and _is_childless(self._process.pid):
            self.signal(signal.SIGKILL)
        poller.nap()

    def _group_has_members(self) -> bool:
        """Tell whether any process but the leader still runs in the group."""
        leader = self._leader.pid
        pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
        for pid in pids:
            with suppress(OSError):  # The process has just ended.
                if os.getpgid(pid) == leader and pid != leader and not _is_zombie(pid):
                    return True
        return False


def _start_leader(orphan_seconds: float | None) -> subprocess.Popen[bytes]:
    """Start the shell that leads a new process group. `Child` explains `orphan_seconds`."""
    script = _AWAIT_PARENTS_END
    if orphan_seconds is not None:
        script += _END_GROUP % (_NAPS_PER_SECOND * orphan_seconds)
    return subprocess.Popen(
        ["/bin/sh", "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        process_group=0,
    )


def _start(program: Program, env: Mapping[str, str], group: int) -> subprocess.Popen[str] | Fork:
    """Start `program` in the process group `group`, with no input, and with pipes for its output."""
    try:
        if callable(program):
            return Fork(program, env, group)
        return subprocess.Popen(
            program,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            process_group=group,
        )
    except OSError as error:
        name = sys.executable if callable(program) else program[0]
        raise InputError(f"cannot start {name}: {error.strerror}") from None


def _is_childless(pid: int) -> bool:
    with suppress(OSError):  # Linux can be built without this file.
        return not Path(f"/proc/{pid}/task/{pid}/children").read_text()
    return False


def _is_zombie(pid: int) -> bool:
    """Tell whether a process has ended, and only waits for its parent to collect its status."""
    # The file reads "PID (NAME) STATE ...", and the name may itself hold spaces and parentheses.
    _, _, after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
    state = after_name.split()[0]
    return state == b"Z"


def describe_status(status: int) -> str:
    """Return the words for an exit status, to follow the program's name in a message."""
    return f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"


def _read_lines(stream: IO[str], on_line: OnLine) -> None:
    with stream:
        for line in stream:
            # Our own output may have been closed. Reading must go on even then, or the child would block.
            with suppress(OSError):
                on_line(line.rstrip("\n"))
