"""Run a launched consumer, whose arguments are the metadata file and the name of the job's segment.

The module `worker` cannot be the program itself, since importing the package has loaded it already.
"""

import sys

from shmbridge.jobs.processes.worker import main

if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
