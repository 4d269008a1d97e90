"""Our own files, of a model or a tensor: ``.npz`` archives that `numpy.load` opens without pickle."""

import json
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from shmbridge.errors import InputError
from shmbridge.formats.arrays.members import members_for_all, read_spans
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.models.families import family_with
from shmbridge.formats.opening import split_name
from shmbridge.formats.reader import ZIP, FileReader, InputFile, Procs, own_span
from shmbridge.formats.text.blocks import blaming
from shmbridge.limits import require_room
from shmbridge.tensor import DenseTensor, Fitted, Labels, Shape, SparseTensor, Tensor
from shmbridge.tensor.boxes.box import checked_shape, format_shape
from shmbridge.tensor.labels import timekeeping
from shmbridge.tensor.labels.labels import default_names
from shmbridge.tensor.missing import Unlisted

FORMAT_VERSION = 3
MOST_PADDING = 1 << 16  # characters, beyond three times the labels' own
# How the names of the arrays begin whose layout each version brought. A file gets the lowest version that it needs.
_SINCE_VERSION = {
    2: ("packed_labels_", "missing_cells", "variance_", "core", "nan_is", "offsets"),
    3: ("stream_state", "timekeeping", "unlisted"),
}


def write_archive(content: Tensor | Fitted, file: BinaryIO) -> None:
    members: dict[str, Any]
    if isinstance(content, Fitted):
        members = {"report": content.report_json(), **content.arrays()}
    elif isinstance(content, DenseTensor):
        members = {"array": content.array} | ({"nan_is_missing": True} if content.nan_is_missing else {})
    else:
        members = {"shape": content.shape, "coords": content.coords, "values": content.values}
        members |= {"missing_cells": content.missing_cells} if content.missing_cells.size else {}
        members |= {"unlisted": str(content.unlisted)} if content.unlisted != Unlisted.ZEROS else {}
    np.savez(file, **beside(members, content.labels), **members)


def beside(names: Iterable[str], labels: Labels) -> dict[str, Any]:
    """Return the members that go with arrays of these names: the labels, and the format's version."""
    members = _label_members(labels)
    present = *names, *members
    needed = [version for version, new in _SINCE_VERSION.items() if any(name.startswith(new) for name in present)]
    return {"format_version": max(needed, default=1), **members}


class _Archive(np.lib.npyio.NpzFile):
    """An archive that checks what an array's header declares, since numpy allocates that before it reads any data."""

    zip: zipfile.ZipFile

    def __getitem__(self, key: str) -> Any:
        if key in self:
            self._check(f"{key}.npy" if f"{key}.npy" in self.zip.namelist() else key)
        return super().__getitem__(key)

    def _check(self, name: str) -> None:
        with self.zip.open(name) as member:
            is_first_version = npy.read_magic(member) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(member)
        item_bytes = max(dtype.itemsize, 1)
        array = f"the {format_shape(shape)} array {name.removesuffix('.npy')!r:.80}"
        if math.prod(shape) * item_bytes > self.zip.getinfo(name).file_size:
            raise InputError(f"{array} is cut short: it holds fewer values than it declares")
        require_room(math.prod(filter(None, shape)) * item_bytes, array)  # as a list, even empty rows take room


@contextmanager
def opened(path: PathLike) -> Iterator[Mapping[str, Any]]:
    """Give the archive's arrays, each of which is read when it is wanted."""
    try:
        with open(path, "rb") as stream, _Archive(stream) as members:
            if (version := int(members.get("format_version", FORMAT_VERSION))) > FORMAT_VERSION:
                raise InputError(f"it has format {version}, and this shmbridge reads up to {FORMAT_VERSION}")
            yield members
    except (ValueError, TypeError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(str(error)) from None


def _read(file: InputFile) -> Tensor | Fitted:
    """Only the arrays are required, so that any program can write a guess or a tensor."""
    with opened(file.path) as members:
        content = _content(members)
        content.labels = labels_in(members, content.shape)
        return content


def _read_slices(file: InputFile, team: Procs) -> SparseTensor | None:
    found = members_for_all(file.path, team)
    if not ({"coords", "values", "shape"} <= set(found) and len(sizes := found["coords"].array.shape) == 2):
        return None
    if found["values"].array.shape != sizes[1:]:
        return None

    def head() -> tuple[Labels, Any, str]:
        with blaming(file.path), opened(file.path) as members:
            labels = labels_in(members, checked_shape(members["shape"].tolist()))
            return labels, members.get("missing_cells"), str(members.get("unlisted", Unlisted.ZEROS))

    labels, missing, unlisted = team.on_first(head)
    order, nnz = sizes
    start, stop = own_span(nnz, team)
    by_mode = [(mode * nnz + start, mode * nnz + stop) for mode in range(order)]
    layout = found["coords"].array.order
    coords = read_spans(found["coords"], by_mode if layout == "C" else [(start * order, stop * order)], team)
    coords = coords.reshape(order, stop - start, order=layout)
    values = read_spans(found["values"], [(start, stop)], team)
    with team.together(), blaming(file.path):
        return SparseTensor(
            coords, values, labels.shape, labels, missing_cells=None if team.proc else missing, unlisted=unlisted
        )


def _content(members: Mapping[str, Any]) -> Tensor | Fitted:
    names = set(members)
    if {"coords", "values", "shape"} <= names:
        shape, missing = checked_shape(members["shape"].tolist()), members.get("missing_cells")
        unlisted = str(members.get("unlisted", Unlisted.ZEROS))
        return SparseTensor(members["coords"], members["values"], shape, missing_cells=missing, unlisted=unlisted)
    if "array" in names:
        return DenseTensor(members["array"], nan_is_missing="nan_is_missing" in names)
    model_type: type[Fitted] = family_with(names).model_type
    return model_type.from_arrays(members, json.loads(str(members.get("report", "{}"))))


def _label_members(labels: Labels) -> dict[str, Any]:
    members: dict[str, Any] = {"index_base": labels.base} if labels.base else {}
    if not labels.are_plain:
        members["mode_names"] = labels.names
    if labels.timekeeping:
        members["timekeeping"] = json.dumps(timekeeping.as_data(labels.timekeeping))
    for mode, texts in enumerate(labels):
        lengths = list(map(len, texts or ()))
        if len(lengths) * max(lengths, default=0) > 4 * sum(lengths) + MOST_PADDING:  # numpy pads all to the longest
            packed = "\0".join(texts or ()).encode(errors="surrogatepass")
            members[f"packed_labels_{mode}"] = np.frombuffer(packed, np.uint8)
        elif texts:
            members[f"labels_{mode}"] = texts
    return members


def labels_in(members: Mapping[str, Any], shape: Shape) -> Labels:
    names = members["mode_names"].tolist() if "mode_names" in members else default_names(len(shape))
    texts = (_texts(members, mode) for mode in range(len(names)))
    kept = timekeeping.from_data(json.loads(str(members.get("timekeeping", "{}"))))
    return Labels(shape, dict(zip(names, texts, strict=True)), int(members.get("index_base", 0)), kept)


def _texts(members: Mapping[str, Any], mode: int) -> Any:
    if (name := f"packed_labels_{mode}") in members:
        return members[name].tobytes().decode(errors="surrogatepass").split("\0")
    return members[name].tolist() if (name := f"labels_{mode}") in members else None


def _is_archive(file: InputFile) -> bool:
    """Tell whether it is a zip archive of arrays, or a damaged one, which shows no members."""
    if not file.members:
        return file.start.startswith(ZIP) and not split_name(file.path)[2] and file.source.modes is None
    return any(name.endswith(".npy") for name in file.members) and split_name(file.path)[1] != ".npy"


NPZ = FileReader(
    _is_archive,
    _read,
    read_slices=_read_slices,
    holds_models=True,
    holds_labels=True,
)
