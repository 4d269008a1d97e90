"""Reading a tensor file, whole or a share to each proc."""

import logging
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.parallel.world import team_of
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
        if index_base is None and (index_base := min(team.gather_all(int(coords.min(initial=1))))) == 0:
            log.info("%s holds an index 0, so it is read as 0-based", path)
        coords -= index_base
        tops = team.gather_all(coords.max(axis=1, initial=0).tolist())
        with team.together():
            tensor = SparseTensor(coords, values, [max(mode) + 1 for mode in zip(*tops, strict=True)])
        if not any(team.gather_all(bool(tensor.values.any()))):
            raise InputError(f"{path}: the tensor is all zeros")
    return tensor
