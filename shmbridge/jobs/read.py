"""Reading a tensor file of any format, whole or a share to each proc."""

import logging
import os
from collections.abc import Iterable
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.reader import InputFile, Source
from shmbridge.formats.readers import reader_for
from shmbridge.formats.sidecars import read_labels
from shmbridge.formats.text.blocks import blaming
from shmbridge.parallel.team import Team
from shmbridge.parallel.world import team_of
from shmbridge.tensor import Box, DenseTensor, Fitted, SparseTensor, Tensor

log = logging.getLogger(__name__)


def read(
    path: PathLike,
    index_base: int | None = None,
    *,
    modes: Iterable[str | int] | None = None,
    value: str | int | None = None,
    labels: PathLike | None = None,
    missing: Any = None,
    comm: Any = None,
) -> Tensor:
    """Read a tensor, in the format that its content shows, or a table whose columns `modes` and `value` make one.

    In a text table without a header, columns go by number, from 1.
    `index_base` overrides the file's header and evidence. `labels` is a folder of ``.map`` files. Cells that are
    `missing` may hold NaN. With an mpi4py `comm`, each proc gets a share, to pass to ``publish(share, comm=comm)``.
    """
    return read_tensor(Source(path, index_base, modes, value, labels, missing, comm is not None), comm)


def read_tensor(source: Source, comm: Any = None) -> Tensor:
    with team_of(comm) as team, team.verb("read"):
        if isinstance(tensor := read_content(source, team), Fitted):
            raise InputError(f"{source.path} holds a model, not a tensor")
        with team.together():
            has_nonzero = _has_nonzero(tensor)
        if not any(team.gather_all(has_nonzero)):
            raise InputError(f"{source.path}: the tensor is all zeros")
    return tensor


def read_content(source: Source, team: Team) -> Tensor | Fitted:
    path = source.path
    log.info("reading %s", path, extra={"transient": True})
    if source.index_base not in (None, 0, 1):
        raise InputError(f"the index base is 0 or 1, found {source.index_base!r}")
    if source.value is not None and source.modes is None:
        raise InputError("value (--value) names a table's column, so it needs modes (--modes) too")
    with team.together(), blaming(path):
        if team.size > 1 and os.path.exists(path) and not os.path.isfile(path):
            raise InputError("several procs can share only a regular file; from a pipe, each would miss lines")
        reader = reader_for(file := InputFile(source))
        if reader.read:
            content = reader.read(file)
            if isinstance(content, DenseTensor) and content.stored and not source.in_place:
                content = DenseTensor(content.array, content.labels)
    if reader.read_share:
        return reader.read_share(file, team)
    with team.together():
        if source.index_base is not None:
            raise InputError(f"{path} is not text with indices, so index_base (--index-base) does not apply")
        if source.labels is not None or content.labels.are_plain:
            content.labels = read_labels(path, source.labels, content.shape, content.labels.base)
    return _share_of(content, team) if isinstance(content, SparseTensor) and team.size > 1 else content


def _has_nonzero(x: Tensor) -> bool:
    if isinstance(x, DenseTensor) and x.stored:  # the first one ends the reading
        return any(values.any() for _, values in x.stored.pieces(Box.whole(x.shape)))
    return bool(x.values.any())


def _share_of(tensor: SparseTensor, team: Team) -> SparseTensor:
    some = slice(tensor.nnz * team.proc // team.size, tensor.nnz * (team.proc + 1) // team.size)
    entries, missing = (tensor.coords[:, some].copy(), tensor.values[some].copy()), tensor.missing_cells
    return SparseTensor(*entries, tensor.shape, tensor.labels, missing_cells=None if team.proc else missing)
