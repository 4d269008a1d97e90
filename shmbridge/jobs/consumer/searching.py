"""Set up the fit of a whole tensor, which is a search over ranks and starts. This loads Numba."""

from collections.abc import Iterator
from contextlib import contextmanager

from shmbridge.jobs.consumer.attach import Attachment
from shmbridge.jobs.consumer.work import Work
from shmbridge.jobs.job import Job
from shmbridge.kernels.runtime.threads import Threads
from shmbridge.parallel.shares import DistributedTensor
from shmbridge.solvers.core.engines import open_engine
from shmbridge.solvers.core.task.solver import Task
from shmbridge.solvers.judge.search.search import Search


@contextmanager
def open_work(tensor: DistributedTensor, job: Job, peer: Attachment | None, threads: Threads) -> Iterator[Work]:
    """Open the job's device, and yield the search for its model. Collective."""
    with open_engine(job.options.device, tensor.team, threads) as engine:
        task = Task(tensor, job.options, engine, job.guess)
        yield Work(Search(task, job.seconds), peer, job.labels)
