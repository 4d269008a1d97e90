"""Write a tensor or a model to a file, in the format that the user names or that the file's suffix implies."""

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
from shmbridge.formats.arrow import arrow_csv, pa
from shmbridge.formats.atomic import PathLike, replacing
from shmbridge.formats.interop import as_sparse, as_tensor, refuse_to_drop_weights, warn_of_lost_offsets
from shmbridge.formats.models.families import FAMILIES, family_of
from shmbridge.formats.opening import split_name
from shmbridge.formats.sidecars import labels_to_write, write_label_files, write_own_missing
from shmbridge.formats.text.frostt import are_unix_times
from shmbridge.formats.text.preamble import SHAPE_COMMENT
from shmbridge.tensor import DenseTensor, Fitted, Model, SparseTensor, Tensor
from shmbridge.tensor.losses import Mean
from shmbridge.tensor.models.rebuilt import Rebuilt

log = logging.getLogger(__name__)

_LINES_AT_ONCE = 1 << 20  # Text is made in batches of so many lines, which bounds the memory that it takes.
_TOOLBOX = "toolbox"  # stands for whichever of Tensor Toolbox's text formats suits the content
_FORMAT_BY_SUFFIX = {".npz": "npz", ".npy": "npy", ".bin": "splatt", ".tns": "frostt", ".txt": _TOOLBOX}
_BINARY_FORMATS = "npz", "npy", "splatt"
# Each of these wraps an open file. The levels favour speed over size.
_COMPRESSORS: dict[str | None, Callable[[BinaryIO], Any]] = {
    None: nullcontext,
    "gzip": lambda file: gzip.GzipFile(filename="", mode="wb", compresslevel=4, fileobj=file, mtime=0),
    "bz2": lambda file: bz2.BZ2File(file, "wb"),
    "xz": lambda file: lzma.LZMAFile(file, "wb", preset=1),  # noqa: SIM115
}


def write(content: Tensor | Fitted, path: PathLike, to: str | None = None) -> None:
    """Write a tensor or a model to `path`, in the format `to`, or else in the one that the suffix implies.

    The file appears whole or not at all. Only ``.npz`` has a place for labels and missing cells. With another format,
    labels go into ``.map`` files in a folder beside the file, and a tensor's missing cells into a file beside it. A
    model that is written as ``.npy`` becomes the data that it predicts. A tensor with cell weights is refused.
    """
    if not isinstance(content, Fitted):
        content = as_tensor(content)
        refuse_to_drop_weights(content, "a tensor's file")
    name = format_for(path, to)
    if name == "npz":
        _write_file(content, path, name)
        write_own_missing(path, None)  # This removes the list of a file that was there before.
        return

    if name == "npy" and isinstance(content, Fitted):
        content = Rebuilt.of(content).as_tensor()
    name = _format_for_content(content, name, was_named=to is not None)
    label_files = labels_to_write(path, content.labels)  # This may refuse, so it comes before anything is written.
    _write_file(content, path, name)
    write_label_files(label_files)
    if isinstance(content, Fitted) and content.to_mean() != Mean():
        log.warning(
            "%s text has no place for the loss, so a model read from it predicts m and not the data's mean", name
        )
    warn_of_lost_offsets(content)
    write_own_missing(path, content if isinstance(content, SparseTensor) else None)


def _write_file(content: Tensor | Fitted, path: PathLike, name: str) -> None:
    """Write `content` atomically in the format `name`, compressed as the suffix of `path` asks."""
    compressor = _COMPRESSORS[split_name(path).compression]
    with replacing(path) as file, compressor(file) as stream:
        WRITERS[name](content, stream)


def format_for(path: PathLike, to: str | None) -> str:
    """Return the name of the format that `to` or the suffix of `path` asks for: a key of WRITERS, or "toolbox"."""
    _, suffix, compression = split_name(path)
    name = _FORMAT_BY_SUFFIX.get(suffix, suffix.removeprefix(".")) if to is None else to
    if name not in (*WRITERS, _TOOLBOX):
        asked = f"the name {path}" if to is None else repr(to)
        raise InputError(
            f"{asked} tells no format; end the name in .tns, .txt or .npz, or choose from {', '.join(WRITERS)}"
        )
    if compression not in _COMPRESSORS:
        raise InputError(f"text can be written as .gz, .bz2 or .xz, but not as {path}")
    if compression and name in _BINARY_FORMATS:
        raise InputError(f"the binary format {name} is not compressed, but the name {path} says that it is")
    return name


def _format_for_content(content: Tensor | Fitted, name: str, was_named: bool) -> str:
    """Return the key of WRITERS that the format `name` means for `content`, or refuse a format that cannot hold it.

    `was_named` says that the user named the format, so that it was not just implied by a suffix.
    """
    if isinstance(content, Fitted):
        family = family_of(content)
        if not family.text_format:
            raise InputError(f"a {family.name} model can be written only as npz, or rebuilt as npy")
        is_tns_suffix = name == "frostt" and not was_named  # For a model, that suffix only asks for text.
        if name in (family.text_format, _TOOLBOX) or is_tns_suffix:
            return family.text_format
        raise InputError(f"a model cannot be written as {name}")
    if any(name == family.text_format for family in FAMILIES):
        raise InputError(f"a tensor cannot be written as {name}")
    if name in ("tensor", "npy") and not content.is_dense:
        raise InputError(f"{name} is a dense format, and this tensor is sparse")
    if name == _TOOLBOX:
        return "tensor" if content.is_dense else "sptensor"
    return name


def _write_frostt(x: Tensor, file: BinaryIO) -> None:
    """Write FROSTT's format, which is only the entries. Add a comment with the shape where a reader needs it.

    A reader needs it if the last slices are empty, or if the values look like times, as in a list of events.
    """
    x = as_sparse(x)
    implied_shape = tuple(x.coords.max(axis=1, initial=-1) + 1)
    if implied_shape != x.shape or are_unix_times(x.values):
        _write_lines(file, [SHAPE_COMMENT, *x.shape])
    _write_entries(x, file)


def _write_sptensor(x: Tensor, file: BinaryIO) -> None:
    """Write Tensor Toolbox's format for a sparse tensor."""
    x = as_sparse(x)
    _write_lines(file, ["sptensor indices-start-at-one"], [len(x.shape)], x.shape, [x.nnz])
    _write_entries(x, file)


def _write_tensor(x: DenseTensor, file: BinaryIO) -> None:
    """Write Tensor Toolbox's format for a dense tensor, which has one value on each line, in Fortran order."""
    _write_lines(file, ["tensor"], [len(x.shape)], x.shape)
    for start in range(0, x.array.size, _LINES_AT_ONCE):
        values = x.array.T.flat[start : start + _LINES_AT_ONCE]
        _write_columns(file, [values.astype(float)])


def _write_ktensor(model: Model, file: BinaryIO) -> None:
    """Write Tensor Toolbox's format for a CP model."""
    _write_lines(file, ["ktensor"], [len(model.shape)], model.shape, [model.rank], model.weights.tolist())
    for factor in model.factors:
        _write_lines(file, ["matrix"], [2], factor.shape)
        _write_columns(file, factor.T)


def _write_entries(x: SparseTensor, file: BinaryIO) -> None:
    """Write a line for each entry, with its indices from 1 and then its value."""
    for start in range(0, x.nnz, _LINES_AT_ONCE):
        batch = slice(start, start + _LINES_AT_ONCE)
        indices = x.coords[:, batch].astype(np.int64) + 1
        _write_columns(file, [*indices, x.values[batch].astype(float)])


def _write_lines(file: BinaryIO, *lines: Iterable[object]) -> None:
    """Write each of `lines` as its items with blanks between them."""
    for items in lines:
        line = " ".join(map(str, items))
        file.write(f"{line}\n".encode())


def _write_columns(file: BinaryIO, columns: Iterable[Any]) -> None:
    """Write arrays of one length side by side. Each number gets the fewest digits that read back exactly."""
    table = pa.table({str(number): column for number, column in enumerate(columns)})
    arrow_csv.write_csv(table, file, arrow_csv.WriteOptions(include_header=False, delimiter=" "))


# For each format, this has the function that writes a tensor or a model to an open file.
WRITERS: dict[str, Callable[[Any, BinaryIO], None]] = {
    "frostt": _write_frostt,
    "sptensor": _write_sptensor,
    "tensor": _write_tensor,
    "ktensor": _write_ktensor,
    "npz": write_archive,
    "npy": write_npy,
    "splatt": lambda x, file: write_splatt(as_sparse(x), file),
}
