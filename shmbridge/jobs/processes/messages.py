"""This module says what passes between a process and the consumers that it launches, beside the bridge."""

from typing import NamedTuple

from shmbridge.jobs.job import Job

EVENT = "shmbridge-event "  # begins the lines in which proc 0 reports


class Assignment(NamedTuple):
    """What launched consumers do. It travels by pickle, in a private segment that no metadata names."""

    job: Job  # without the guess and the labels, which come over the bridge
    procs: int
