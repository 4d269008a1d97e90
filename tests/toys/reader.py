"""A toy reader. Its format has a line of JSON for each slice, so no offset finds a cell."""

import json
import os
from itertools import islice
from pathlib import Path

import numpy as np

import shmbridge as sb
from shmbridge.formats.reader import FileReader
from shmbridge.formats.readers import READERS
from shmbridge.tensor.dense import Stored


class Slices(Stored):
    def read(self, box):
        with open(f"{self.path}.reads", "a") as reads:  # for the tests
            print(json.dumps([os.getpid(), box]), file=reads)
        with open(self.path) as file:
            slices = [json.loads(line) for line in islice(file, 1 + box[0][0], 1 + box[0][1])]
        return np.array(slices, self.dtype)[:, *box.slices()[1:]]


def read(file):
    with open(file.path) as lines:
        labels = json.loads(next(lines).removeprefix("TOY"))
    shape = tuple(map(len, labels.values()))
    return sb.DenseTensor(Slices(os.path.abspath(file.path), shape, np.dtype("i4"), "C"), labels)


def write(path, array, labels):
    Path(path).write_text("TOY" + "\n".join(map(json.dumps, [labels, *array.tolist()])))


READERS.insert(0, TOY := FileReader(lambda file: file.start.startswith(b"TOY"), read))
