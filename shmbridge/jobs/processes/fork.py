"""Run a function in a forked child, which saves the time to start Python and import the package again."""

import os
import signal
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import NoReturn


class Fork:
    """A Fork is a copy of this process that runs `main`, and exits with the status that `main` returns.

    It has as much of the interface of `subprocess.Popen` as `Child` uses: `pid`, `poll`, `wait`, and the pipes `stdout`
    and `stderr`.
    """

    def __init__(self, main: Callable[[], int], env: Mapping[str, str], process_group: int) -> None:
        self._status: int | None = None
        stdout_fd, childs_stdout_fd = os.pipe()
        stderr_fd, childs_stderr_fd = os.pipe()
        self.stdout = open(stdout_fd, errors="replace")  # noqa: SIM115
        self.stderr = open(stderr_fd, errors="replace")  # noqa: SIM115
        # Signals are blocked across the fork. If a handler raised in the child before it reached `main`, the exception
        # would unwind the parent's stack there, and run the parent's clean-ups.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self.pid = os.fork()
            if self.pid == 0:
                _run_in_child(main, env, (childs_stdout_fd, childs_stderr_fd), process_group, mask)
            with suppress(ProcessLookupError):  # The child does this too, since either of the two may run first.
                os.setpgid(self.pid, process_group)
        finally:
            os.close(childs_stdout_fd)
            os.close(childs_stderr_fd)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def poll(self) -> int | None:
        """Return the child's exit status, or None if it is still running."""
        return self.wait(os.WNOHANG)

    def wait(self, flags: int = 0) -> int | None:
        """Wait for the child to end, and return its exit status. The `flags` are those of `os.waitpid`."""
        if self._status is None:
            try:
                ended_pid, wait_status = os.waitpid(self.pid, flags)
            except ChildProcessError:  # The program ignores SIGCHLD, so the status is lost.
                self._status = 0
            else:
                self._status = os.waitstatus_to_exitcode(wait_status) if ended_pid else None
        return self._status


def _run_in_child(
    main: Callable[[], int], env: Mapping[str, str], output_fds: tuple[int, int], group: int, mask: Iterable[int]
) -> NoReturn:
    """Give the child the files, environment and signal mask of a newly started program, run `main`, and exit."""
    status = 1  # if anything raises
    try:
        os.setpgid(0, group)
        standard_fds = [os.open(os.devnull, os.O_RDONLY), *output_fds]  # to become 0, 1 and 2
        for number, fd in enumerate(standard_fds):
            os.dup2(fd, number)
        # The child must not keep the parent's files open, or the parent's locks would outlive the parent.
        highest_fd = max(map(int, os.listdir("/proc/self/fd")))
        os.closerange(len(standard_fds), highest_fd + 1)
        os.environ.clear()
        os.environ.update(env)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        status = main()
    finally:
        os._exit(status)  # This skips the exit handlers, which are the parent's.
