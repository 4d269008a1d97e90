"""Finding and ending the processes that tests started, by a variable that they inherit: their mark.

As a program, `reaper.py PID MARK` ends those of that mark once process PID has gone, however it went.
"""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path


def new_mark():
    return f"SHMBRIDGE_TEST_{os.urandom(8).hex()}"


def marked(mark):
    """Return the ids of the living processes that have this mark. A zombie has no environment."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):  # it has just ended
            if f"{mark}=".encode() in Path(f"/proc/{pid}/environ").read_bytes():
                found.append(int(pid))
    return sorted(found)


def kill_marked(mark):
    """Kill the processes of this mark, and any that they start meanwhile."""
    while pids := marked(mark):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.01)


if __name__ == "__main__":
    while os.getppid() == int(sys.argv[1]):
        time.sleep(0.2)
    kill_marked(sys.argv[2])
