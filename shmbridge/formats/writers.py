"""Writing a tensor or a model in the format that a name or a suffix asks for."""

import bz2
import gzip
import logging
import lzma
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, BinaryIO

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.arrays.archive import write_archive
from shmbridge.formats.arrays.npy import write_npy
from shmbridge.formats.arrays.splatt import write_splatt
from shmbridge.formats.atomic import PathLike, replacing
from shmbridge.formats.interop import as_sparse, as_tensor, tell_of_lost_offsets
from shmbridge.formats.libraries import arrow_csv, pa
from shmbridge.formats.models.families import FAMILIES, family_of
from shmbridge.formats.opening import split_name
from shmbridge.formats.sidecars import labels_to_write, write_label_files, write_own_missing
from shmbridge.formats.text.frostt import are_unix_times
from shmbridge.formats.text.preamble import SHAPE_COMMENT
from shmbridge.tensor import DenseTensor, Fitted, Model, SparseTensor, Tensor
from shmbridge.tensor.losses import Mean
from shmbridge.tensor.models.rebuilt import Rebuilt

log = logging.getLogger(__name__)

_CHUNK = 1 << 20
_BY_SUFFIX = {".npz": "npz", ".npy": "npy", ".bin": "splatt", ".tns": "frostt", ".txt": "toolbox"}
_BINARY = "npz", "npy", "splatt"
_COMPRESSORS: dict[str | None, Callable[[BinaryIO], Any]] = {
    None: nullcontext,
    "gzip": lambda file: gzip.GzipFile("", "wb", 4, file, mtime=0),
    "bz2": lambda file: bz2.BZ2File(file, "wb"),
    "xz": lambda file: lzma.LZMAFile(file, "wb", preset=1),  # noqa: SIM115
}


def write(content: Tensor | Fitted, path: PathLike, to: str | None = None) -> None:
    """Atomically. A format that has no place for labels gets them as ``.map`` files in a folder beside it.

    A tensor's missing cells go beside it too. As ``.npy``, a model is the data that it predicts.
    """
    content, name = content if isinstance(content, Fitted) else as_tensor(content), format_for(path, to)
    if name == "npy" and isinstance(content, Fitted):
        content = Rebuilt.of(content).as_tensor()
    if name != "npz":
        name = _text_or_binary(content, name, was_named=to is not None)
    label_files = {} if name == "npz" else labels_to_write(path, content.labels)
    with replacing(path) as file, _COMPRESSORS[split_name(path)[2]](file) as stream:
        WRITERS[name](content, stream)
    write_label_files(label_files)
    if name != "npz" and isinstance(content, Fitted) and content.to_mean() != Mean():
        log.warning(
            "%s text has no place for the loss, so a model read from it predicts m and not the data's mean", name
        )
    if name != "npz":
        tell_of_lost_offsets(content)
    write_own_missing(path, content if name != "npz" and isinstance(content, SparseTensor) else None)


def format_for(path: PathLike, to: str | None) -> str:
    _, suffix, compression = split_name(path)
    name = _BY_SUFFIX.get(suffix, suffix[1:]) if to is None else to
    if name not in (*WRITERS, "toolbox"):
        asked = f"the name {path}" if to is None else repr(to)
        raise InputError(
            f"{asked} tells no format; end the name in .tns, .txt or .npz, or choose from {', '.join(WRITERS)}"
        )
    if compression not in _COMPRESSORS:
        raise InputError(f"text can be written as .gz, .bz2 or .xz, but not as {path}")
    if compression and name in _BINARY:
        raise InputError(f"the binary format {name} is not compressed, but the name {path} says that it is")
    return name


def _text_or_binary(content: Tensor | Fitted, name: str, was_named: bool) -> str:
    """The writer that `name` means for this content."""
    if isinstance(content, Fitted):
        if not (own := family_of(content).text_format):
            raise InputError(f"a {family_of(content).name} model can be written only as npz, or rebuilt as npy")
        if name in (own, "toolbox") or (name == "frostt" and not was_named):
            return own
        raise InputError(f"a model cannot be written as {name}")
    if name in (family.text_format for family in FAMILIES):
        raise InputError(f"a tensor cannot be written as {name}")
    if name in ("tensor", "npy") and not content.is_dense:
        raise InputError(f"{name} is a dense format, and this tensor is sparse")
    return name if name != "toolbox" else "tensor" if content.is_dense else "sptensor"


def _frostt(x: Tensor, file: BinaryIO) -> None:
    x = as_sparse(x)
    if tuple(x.coords.max(axis=1, initial=-1) + 1) != x.shape or are_unix_times(x.values):
        _lines(file, [SHAPE_COMMENT, *x.shape])
    _entries(x, file)


def _sptensor(x: Tensor, file: BinaryIO) -> None:
    x = as_sparse(x)
    _lines(file, ["sptensor indices-start-at-one"], [len(x.shape)], x.shape, [x.nnz])
    _entries(x, file)


def _tensor(x: DenseTensor, file: BinaryIO) -> None:
    _lines(file, ["tensor"], [len(x.shape)], x.shape)
    for start in range(0, x.array.size, _CHUNK):
        _columns(file, [x.array.T.flat[start : start + _CHUNK].astype(float)])


def _ktensor(model: Model, file: BinaryIO) -> None:
    _lines(file, ["ktensor"], [len(model.shape)], model.shape, [model.rank], model.weights.tolist())
    for factor in model.factors:
        _lines(file, ["matrix"], [2], factor.shape)
        _columns(file, factor.T)


def _entries(x: Any, file: BinaryIO) -> None:
    for start in range(0, x.nnz, _CHUNK):
        some = slice(start, start + _CHUNK)
        _columns(file, [*(x.coords[:, some].astype(np.int64) + 1), x.values[some].astype(float)])


def _lines(file: BinaryIO, *lines: Iterable[object]) -> None:
    file.write("".join(" ".join(map(str, words)) + "\n" for words in lines).encode())


def _columns(file: BinaryIO, columns: Iterable[Any]) -> None:
    """Numbers get the fewest digits that read back exactly."""
    table = pa.table({str(number): column for number, column in enumerate(columns)})
    arrow_csv.write_csv(table, file, arrow_csv.WriteOptions(include_header=False, delimiter=" "))


WRITERS: dict[str, Callable[[Any, BinaryIO], None]] = {
    "frostt": _frostt,
    "sptensor": _sptensor,
    "tensor": _tensor,
    "ktensor": _ktensor,
    "npz": write_archive,
    "npy": write_npy,
    "splatt": lambda x, file: write_splatt(as_sparse(x), file),
}
