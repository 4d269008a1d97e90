"""The command, with the toys."""

from shmbridge.cli.main import main

main()
