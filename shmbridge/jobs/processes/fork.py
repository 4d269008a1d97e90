"""A child that is a copy of this process, and so need not start Python and import what this one has."""

import os
import signal
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import NoReturn


class Fork:
    """It runs `main` and nothing else. To `Child`, it is a `subprocess.Popen` whose output goes to pipes."""

    def __init__(self, main: Callable[[], int], env: Mapping[str, str], process_group: int) -> None:
        self._status: int | None = None
        (out, their_out), (err, their_err) = os.pipe(), os.pipe()
        self.stdout, self.stderr = open(out, errors="replace"), open(err, errors="replace")  # noqa: SIM115
        # A handler that raised in the copy before `main` would send it on through this process's code.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self.pid = os.fork()
            if not self.pid:
                _run(main, env, (their_out, their_err), process_group, mask)
            with suppress(ProcessLookupError):  # on both sides, since either may go first
                os.setpgid(self.pid, process_group)
        finally:
            os.close(their_out)
            os.close(their_err)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def poll(self) -> int | None:
        return self.wait(os.WNOHANG)

    def wait(self, flags: int = 0) -> int | None:
        if self._status is None:
            try:
                pid, status = os.waitpid(self.pid, flags)
            except ChildProcessError:  # SIGCHLD is ignored, so the status is lost
                pid, status = self.pid, 0
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status


def _run(
    main: Callable[[], int], env: Mapping[str, str], outputs: tuple[int, int], group: int, mask: Iterable[int]
) -> NoReturn:
    status = 1
    try:
        os.setpgid(0, group)
        for number, fd in enumerate([os.open(os.devnull, os.O_RDONLY), *outputs]):
            os.dup2(fd, number)
        os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        os.environ.clear()
        os.environ.update(env)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        status = main()
    finally:
        os._exit(status)
