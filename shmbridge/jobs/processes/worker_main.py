"""Run a launched consumer. `worker` cannot be the program itself, since importing the package has loaded it already."""

import sys

from shmbridge.jobs.processes.worker import main

if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
