"""These cases hand a tensor over without fitting it. Their floor is a plain copy into new shared memory."""

import mmap
from collections.abc import Iterator

import numpy as np

import shmbridge as sb
from benchmarks.waits.case import Case
from benchmarks.waits.inputs import Input, Inputs


def cases(inputs: Inputs) -> Iterator[Case]:
    for given in inputs.small_table, inputs.large_table, inputs.small_array, inputs.large_array:
        yield Case("publish, attach and reply", "bridge", given, hand_over, {"a copy to shared memory": copy})


def hand_over(given: Input) -> None:
    with sb.publish(given.x, meta=given.output("meta")) as shared:
        with sb.attach(shared.meta) as attached:
            attached.reply(given.model)
        shared.wait()


def copy(given: Input) -> None:
    arrays = [given.x.coords, given.x.values] if given.modes else [given.raw]
    for array in arrays + list(given.model.factors):
        np.ndarray(array.shape, array.dtype, mmap.mmap(-1, array.nbytes))[:] = array
