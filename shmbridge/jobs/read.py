"""Reading a tensor file, whole or a share to each proc."""

import logging
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.parallel.world import team_of
from shmbridge.tensor.sorting import sort_in_place
from shmbridge.tensor.sparse import SparseTensor

log = logging.getLogger(__name__)


def read(path: PathLike, index_base: int | None = None, *, comm: Any = None) -> SparseTensor:
    """Read FROSTT text. Indices count from 1, or from 0 if any index is 0; `index_base` overrides that.

    With an mpi4py `comm`, each proc gets a share of the entries, to pass to ``publish(share, comm=comm)``.
    """
    from shmbridge.formats.frostt import read_entries  # consumers never need pyarrow

    log.info("reading %s", path, extra={"transient": True})
    with team_of(comm) as team, team.verb("read"):
        with team.together():
            coords, values = read_entries(path, index_base, team.proc, team.size)
        entries = sum(team.gather_all(values.size))
        tops = np.max(team.gather_all(coords.max(axis=1, initial=0)), axis=0)
        if team.broadcast(bool(values.size and values[0] == entries - 1 >= 10 and (coords[:, 0] == tops).all())):
            raise InputError(
                f"{path}: the first line looks like the shape and the number of entries, which FROSTT text does not "
                "have; put # before it, or move it down if it is an entry"
            )
        if index_base is None and (index_base := min(team.gather_all(int(coords.min(initial=1))))) == 0:
            log.info("%s holds an index 0, so it is read as 0-based", path)
        coords -= index_base
        shape = (tops + 1 - index_base).tolist()
        with team.together():
            sort_in_place(coords, values, tuple(shape))  # SparseTensor would sort a copy
            tensor = SparseTensor(coords, values, shape)
        if not any(team.gather_all(bool(tensor.values.any()))):
            raise InputError(f"{path}: the tensor is all zeros")
    return tensor
