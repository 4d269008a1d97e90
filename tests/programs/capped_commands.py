"""Run commands under caps on memory and processor time, each in a copy of this process: BYTES COMMAND...

It prints a line of JSON for each.
"""

import json
import os
import resource
import sys
import tempfile

import shmbridge.solvers.core.engines  # noqa: F401 (it loads Numba once for all)
from shmbridge.cli.main import main

SECONDS = 60  # far beyond any honest run: it ends one that runs on

cap, *commands = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_AS, (int(cap), int(cap)))
resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
for command in commands:
    output = tempfile.TemporaryFile("w+")  # noqa: SIM115 (the copy must not close it)
    pid = os.fork()
    if pid == 0:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        sys.argv = ["shmbridge", *command.split()]
        main()
    _, status, usage = os.wait4(pid, 0)
    output.seek(0)
    print(json.dumps({"status": status, "output": output.read(), "peak_bytes": 1024 * usage.ru_maxrss}), flush=True)
