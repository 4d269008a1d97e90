"""Read and write our own files of models and tensors: ``.npz`` archives that `numpy.load` opens without pickle.

The named arrays in an archive are its *members*. docs/files.md lists them.
"""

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
from shmbridge.formats.text.blocks import naming_in_errors
from shmbridge.limits import require_room
from shmbridge.tensor import DenseTensor, Fitted, Labels, Shape, SparseTensor, Tensor
from shmbridge.tensor.boxes.box import checked_shape, format_shape
from shmbridge.tensor.labels import timekeeping
from shmbridge.tensor.labels.labels import default_names
from shmbridge.tensor.missing import Unlisted

FORMAT_VERSION = 4  # the newest that this code reads
# Each version brought the members whose names begin like this. A file is marked with the lowest version that has all
# of its members, so that an older shmbridge can open it if it can understand it.
_NEW_IN_VERSION = {
    2: ("packed_labels_", "missing_cells", "variance_", "core", "nan_is", "offsets"),
    3: ("stream_state", "timekeeping", "unlisted"),
    4: ("noise_", "gaps"),
}
_SPARSE_MEMBERS = {"coords", "values", "shape"}  # An archive that has these holds a sparse tensor.

# numpy pads each string of an array to the longest. Labels are packed in another way if they would then take more
# than _MAX_PADDED_RATIO times their own characters, plus _FREE_PADDING characters, which are too few to matter.
_MAX_PADDED_RATIO = 4
_FREE_PADDING = 1 << 16


def write_archive(content: Tensor | Fitted, file: BinaryIO) -> None:
    """Write a tensor or a model, with its labels, to an open file."""
    members: dict[str, Any]
    if isinstance(content, Fitted):
        members = {"report": content.report_json(), **content.arrays()}
    elif isinstance(content, DenseTensor):
        members = {"array": content.array}
        if content.nan_is_missing:
            members["nan_is_missing"] = True
    else:
        members = {"shape": content.shape, "coords": content.coords, "values": content.values}
        if content.missing_cells.size:
            members["missing_cells"] = content.missing_cells
        if content.unlisted != Unlisted.ZEROS:
            members["unlisted"] = str(content.unlisted)
    np.savez(file, **companion_members(members, content.labels), **members)


def companion_members(names: Iterable[str], labels: Labels) -> dict[str, Any]:
    """Return the members that go with arrays of these `names`: the format's version, and the labels."""
    label_members = _label_members(labels)
    all_names = *names, *label_members
    needed_version = 1
    for version, prefixes in _NEW_IN_VERSION.items():
        if any(name.startswith(prefixes) for name in all_names):
            needed_version = version
    return {"format_version": needed_version, **label_members}


class _Archive(np.lib.npyio.NpzFile):
    """An _Archive checks the size that an array's header declares, since numpy allocates that before it reads."""

    zip: zipfile.ZipFile

    def __getitem__(self, key: str) -> Any:
        if key in self:
            self._check(f"{key}.npy" if f"{key}.npy" in self.zip.namelist() else key)
        return super().__getitem__(key)

    def _check(self, name: str) -> None:
        """Refuse the member `name` if it declares more values than it holds, or than fit in memory."""
        with self.zip.open(name) as member:
            if npy.read_magic(member) == (1, 0):
                shape, _, dtype = npy.read_array_header_1_0(member)
            else:
                shape, _, dtype = npy.read_array_header_2_0(member)
        item_bytes = max(dtype.itemsize, 1)
        array = f"the {format_shape(shape)} array {name.removesuffix('.npy')!r:.80}"
        if math.prod(shape) * item_bytes > self.zip.getinfo(name).file_size:
            raise InputError(f"{array} is cut short: it holds fewer values than it declares")
        # Leave out lengths of 0, since even empty rows take memory when the array is made into a list.
        require_room(math.prod(filter(None, shape)) * item_bytes, array)


@contextmanager
def opened(path: PathLike) -> Iterator[Mapping[str, Any]]:
    """Yield an archive's members by name. Each is read when it is looked up, and any damage raises InputError."""
    try:
        with open(path, "rb") as stream, _Archive(stream) as members:
            version = int(members.get("format_version", FORMAT_VERSION))
            if version > FORMAT_VERSION:
                raise InputError(f"it has format {version}, and this shmbridge reads up to {FORMAT_VERSION}")
            yield members
    except (ValueError, TypeError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(str(error)) from None


def _read(file: InputFile) -> Tensor | Fitted:
    """Read a whole archive. It needs no version, labels or report, so that any program can easily write one."""
    with opened(file.path) as members:
        content = _content(members)
        content.labels = labels_in(members, content.shape)
        return content


def _read_slices(file: InputFile, team: Procs) -> SparseTensor | None:
    """Read this proc's equal share of a sparse tensor's entries. All procs call this together.

    Return None unless the archive holds a sparse tensor, is not compressed, and can be reached by every proc.
    """
    raw_members = members_for_all(file.path, team)
    if not raw_members.keys() >= _SPARSE_MEMBERS:
        return None
    stored_coords = raw_members["coords"].array
    if len(stored_coords.shape) != 2:
        return None
    order, nnz = stored_coords.shape
    if raw_members["values"].array.shape != (nnz,):
        return None

    def read_all_but_entries() -> tuple[Labels, Any, str]:
        with naming_in_errors(file.path), opened(file.path) as members:
            labels = labels_in(members, checked_shape(members["shape"].tolist()))
            return labels, members.get("missing_cells"), _unlisted_in(members)

    labels, missing_cells, unlisted = team.on_first(read_all_but_entries)
    start, stop = own_span(nnz, team)
    if stored_coords.order == "C":  # Each mode's indices lie together.
        spans = [(mode * nnz + start, mode * nnz + stop) for mode in range(order)]
    else:  # Each entry's indices lie together.
        spans = [(start * order, stop * order)]
    coords = read_spans(raw_members["coords"], spans, team).reshape(order, stop - start, order=stored_coords.order)
    values = read_spans(raw_members["values"], [(start, stop)], team)
    if team.proc != 0:
        missing_cells = None  # They all go into proc 0's share.
    with team.together(), naming_in_errors(file.path):
        return SparseTensor(coords, values, labels.shape, labels, missing_cells=missing_cells, unlisted=unlisted)


def _content(members: Mapping[str, Any]) -> Tensor | Fitted:
    """Return the tensor or the model that the members make up, without its labels."""
    names = set(members)
    if names >= _SPARSE_MEMBERS:
        shape = checked_shape(members["shape"].tolist())
        missing_cells = members.get("missing_cells")
        unlisted = _unlisted_in(members)
        return SparseTensor(members["coords"], members["values"], shape, missing_cells=missing_cells, unlisted=unlisted)
    if "array" in names:
        return DenseTensor(members["array"], nan_is_missing="nan_is_missing" in names)
    model_type: type[Fitted] = family_with(names).model_type
    report = json.loads(str(members.get("report", "{}")))
    return model_type.from_arrays(members, report)


def _unlisted_in(members: Mapping[str, Any]) -> str:
    """Return what a sparse tensor's archive says of the cells that it does not list."""
    return str(members.get("unlisted", Unlisted.ZEROS))


def _label_members(labels: Labels) -> dict[str, Any]:
    """Return the members that store `labels`. Whatever has its default value is left out."""
    members: dict[str, Any] = {}
    if labels.base:
        members["index_base"] = labels.base
    if not labels.are_plain:
        members["mode_names"] = labels.names
    if labels.timekeeping:
        members["timekeeping"] = json.dumps(timekeeping.as_data(labels.timekeeping))
    for mode, texts in enumerate(labels):
        if not texts:
            continue
        lengths = list(map(len, texts))
        padded_characters = len(lengths) * max(lengths)
        if padded_characters > _MAX_PADDED_RATIO * sum(lengths) + _FREE_PADDING:
            packed = "\0".join(texts).encode(errors="surrogatepass")
            members[f"packed_labels_{mode}"] = np.frombuffer(packed, np.uint8)
        else:
            members[f"labels_{mode}"] = texts
    return members


def labels_in(members: Mapping[str, Any], shape: Shape) -> Labels:
    """Return the labels that an archive's members store, for a tensor or a model of this `shape`."""
    names = members["mode_names"].tolist() if "mode_names" in members else default_names(len(shape))
    timekeeping_by_mode = timekeeping.from_data(json.loads(str(members.get("timekeeping", "{}"))))
    texts = {name: _label_texts(members, mode) for mode, name in enumerate(names)}
    base = int(members.get("index_base", 0))
    return Labels(shape, texts, base, timekeeping_by_mode)


def _label_texts(members: Mapping[str, Any], mode: int) -> Any:
    """Return the list of one mode's labels, or None if it has none."""
    if f"packed_labels_{mode}" in members:
        return members[f"packed_labels_{mode}"].tobytes().decode(errors="surrogatepass").split("\0")
    if f"labels_{mode}" in members:
        return members[f"labels_{mode}"].tolist()
    return None


def _is_archive(file: InputFile) -> bool:
    """Tell whether the file is a zip archive of arrays, or a damaged zip archive that was probably one."""
    name = split_name(file.path)
    if file.members:
        has_arrays = any(member.endswith(".npy") for member in file.members)
        return has_arrays and name.suffix != ".npy"  # x.npy.zip is a compressed .npy file
    # A damaged archive shows no members. Leave it to other readers if it was meant as compressed text or as a table.
    return file.start.startswith(ZIP) and not name.compression and file.source.modes is None


NPZ = FileReader(
    _is_archive,
    _read,
    read_slices=_read_slices,
    holds_models=True,
    holds_labels=True,
)
