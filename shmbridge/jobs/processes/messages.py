"""This module says what passes between a process and the consumers that it launches, beside the bridge."""

from typing import NamedTuple

from shmbridge.jobs.job import Job

EVENT = "shmbridge-event "  # begins each line of output in which proc 0 reports to its parent


class Assignment(NamedTuple):
    """An Assignment tells launched consumers what to do. It is pickled into a segment that no metadata names."""

    job: Job  # without the guess and the labels, which come over the bridge
    procs: int  # how many were launched
