"""Read and write the files that lie beside a tensor's file, and hold what its format has no place for.

Beside ``x.tns``, the folder ``x.labels`` has a ``.map`` file for each mode, with one label on each line. The file
``x.tns.missing`` lists the missing cells.
"""

import json
import logging
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike, replacing
from shmbridge.formats.missing.listing import read_listing
from shmbridge.formats.opening import FIRST_BYTES, first_bytes, split_name
from shmbridge.formats.text.blocks import NOT_TEXT, naming_in_errors, read_bytes
from shmbridge.tensor import Labels, Shape, SparseTensor
from shmbridge.tensor.labels import timekeeping
from shmbridge.tensor.labels.labels import default_names, loosely
from shmbridge.tensor.missing import OwnMissing, Unlisted

log = logging.getLogger(__name__)

# A .missing file begins with the first of these lines. The second may follow, and ends in a value of Unlisted.
_MISSING_MARK = "# shmbridge: the missing cells, counted from 1"
_UNLISTED_MARK = "# the unlisted cells are "
_TIMEKEEPING_FILE = "timekeeping.json"  # in the folder of labels; says how a table's times became labels
_MAP_FILE_NAME = re.compile(r"mode-?(?P<number>\d+)(?:-(?P<name>.+))?\.map(?:\.gz|\.bz2|\.zst|\.xz)?", re.IGNORECASE)
_UNSAFE_IN_FILE_NAME = re.compile(r"[^\w.~ -]|^ | $")  # what a file system or a shell would mind
_MAX_MODE_NAME_BYTES = 200  # With the rest of a file's name, this stays under the usual limit of 255.


def _labels_folder(path: PathLike) -> Path:
    return Path(f"{split_name(path).stem}.labels")


def _missing_file(path: PathLike) -> Path:
    return Path(f"{os.fspath(path)}.missing")


def stem_for(name: str, mode: int) -> str:
    """Return the stem for a file about one mode, such as ``mode-1-date`` for the first mode if its `name` is "date".

    A default name is left out. Characters that are unsafe in a file's name are percent-encoded, as in a URL.
    """
    safe_name = _UNSAFE_IN_FILE_NAME.sub(_percent_encoded, name)
    if len(safe_name.encode()) > _MAX_MODE_NAME_BYTES:
        raise InputError(f"the mode name {name!r:.80} is too long for a file's name")
    if safe_name == default_names(mode + 1)[mode]:
        return f"mode-{mode + 1}"
    return f"mode-{mode + 1}-{safe_name}"


def _percent_encoded(match: re.Match[str]) -> str:
    return "".join(f"%{byte:02X}" for byte in match[0].encode())


def read_labels(source: PathLike, folder: PathLike | None, shape: Shape, base: int, may_grow: bool = False) -> Labels:
    """Read the labels for the tensor in the file `source`, from the ``.map`` files in `folder`.

    If `folder` is None, use the one beside `source`, or return plain labels if there is none. With `may_grow`, a mode
    that has more labels than indices is lengthened, so the result's shape may exceed `shape`.
    """
    if folder is None:
        folder = _labels_folder(source)
        if not folder.is_dir():
            return Labels(shape, base=base)
    names = list(default_names(len(shape)))
    lengths = list(shape)
    texts: dict[int, list[str] | None] = {}
    for path, file_name in _map_files(folder):
        with naming_in_errors(path):
            mode = int(file_name["number"]) - 1
            if not 0 <= mode < len(shape) or mode in texts:
                raise InputError(f"expected at most one file for each of the modes 1 to {len(shape)}")
            names[mode] = unquote(file_name["name"] or names[mode])
            lines = _read_map_file(path, names[mode], shape[mode])
            texts[mode] = lines or None
            if may_grow and len(lines) > shape[mode]:
                extra = len(lines) - shape[mode]
                log.warning("%s has %d labels, so the mode ends with %d empty slices", path, len(lines), extra)
                lengths[mode] = len(lines)
    with naming_in_errors(folder):
        per_mode = {name: texts.get(mode) for mode, name in enumerate(names)}
        return Labels(tuple(lengths), per_mode, base, _read_timekeeping(Path(folder, _TIMEKEEPING_FILE)))


def _map_files(folder: PathLike) -> list[tuple[Path, re.Match[str]]]:
    """Return each ``.map`` file in `folder` with the parts of its name. Refuse a folder that has none."""
    files = []
    with naming_in_errors(folder):
        for path in sorted(Path(folder).iterdir()):
            if file_name := _MAP_FILE_NAME.fullmatch(path.name):
                files.append((path, file_name))
        if not files:
            raise InputError("expected files named like mode-1.map or mode-1-date.map, found none")
    return files


def _read_timekeeping(path: Path) -> timekeeping.ByMode:
    try:
        return timekeeping.from_data(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name}: {error}") from None


def _read_map_file(path: Path, name: str, length: int) -> list[str]:
    """Return the labels in the ``.map`` file of the mode `name`, which has `length` indices.

    Blank lines are skipped if the other lines are enough for the mode. Otherwise they are empty labels.
    """
    try:
        text = read_bytes(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(NOT_TEXT) from None
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text)]
    filled_lines = [line for line in lines if line]
    if len(filled_lines) >= length or not filled_lines:
        lines = filled_lines
    else:
        if not lines[-1]:  # What follows the last line's end is no label.
            lines.pop()
        if not any(lines[length:]):  # Nor are blank lines beyond the mode's length.
            lines = lines[:length]
    has_heading = len(lines) > length and loosely(lines[0]) == loosely(name)
    return lines[1:] if has_heading else lines


def labels_to_write(path: PathLike, labels: Labels) -> dict[Path, bytes]:
    """Return the content of each file that must be written to put `labels` beside `path`.

    If the folder exists, it may serve another file of the same stem, so it must stay as it is. Then return no files if
    it has the same labels, and otherwise raise InputError.
    """
    folder = _labels_folder(path)
    if folder.exists():
        with suppress(InputError):
            present = read_labels(path, None, labels.shape, labels.base)
            if present == labels and present.timekeeping == labels.timekeeping:
                return {}
        raise InputError(f"{folder} holds other labels, which {path} would get; choose another name, or remove it")
    files = {}
    if labels.timekeeping:
        files[folder / _TIMEKEEPING_FILE] = json.dumps(timekeeping.as_data(labels.timekeeping)).encode()
    if not labels.are_plain:
        for mode, (name, texts) in enumerate(labels.by_name().items()):
            content = _map_file_content(texts or ())
            files[folder / f"{stem_for(name, mode)}.map"] = content
    return files


def _map_file_content(texts: Sequence[str]) -> bytes:
    for text in texts:
        if "\n" in text or "\r" in text:
            raise InputError(f"a .map file cannot hold the label {text!r:.80}; write an .npz file instead")
    return "".join(f"{text}\n" for text in texts).encode()


def write_label_files(files: dict[Path, bytes]) -> None:
    """Write the files that `labels_to_write` has returned."""
    for path, content in files.items():
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as file:
            file.write(content)


def read_own_missing(source: PathLike, shape: Shape, with_cells: bool) -> OwnMissing:
    """Return what the ``.missing`` file beside `source` says about the tensor's missing cells, if there is one.

    Without `with_cells`, read only what it says of the unlisted cells. Of several procs, only the first needs more.
    """
    path = _missing_file(source)
    labels = Labels(shape, base=1)
    if not _is_ours(path):
        return OwnMissing()
    with naming_in_errors(path), open(path, errors="replace") as file:
        # After the mark, two lines are enough to show what the unlisted cells are, and whether any cell is listed.
        lines = [line.strip() for line in islice(file, 1, 3)]
        unlisted = Unlisted.ZEROS
        if lines and lines[0].startswith(_UNLISTED_MARK):
            unlisted = Unlisted.named(lines.pop(0).removeprefix(_UNLISTED_MARK))
    lists_cells = any(lines)
    if not (with_cells and lists_cells):
        return OwnMissing(unlisted=unlisted)
    return OwnMissing(read_listing(path, labels).missing(labels).cells, unlisted)


def write_own_missing(target: PathLike, tensor: SparseTensor | None) -> None:
    """Write the ``.missing`` file beside `target` if `tensor` needs one. If not, remove any that we wrote earlier."""
    path = _missing_file(target)
    if tensor and tensor.own_missing.says_anything and tensor.nnz < math.prod(tensor.shape):
        header = [_MISSING_MARK]
        if tensor.unlisted != Unlisted.ZEROS:
            header.append(_UNLISTED_MARK + tensor.unlisted)
        with replacing(path) as file:
            np.savetxt(file, tensor.missing_cells.T + 1, "%d", header="\n".join(header), comments="")
        log.warning("wrote its missing cells to %s; other programs will take them for zeros", path)
    elif _is_ours(path):  # It belongs to the file that has just been replaced.
        path.unlink()


def _is_ours(path: Path) -> bool:
    """Tell whether `path` is a ``.missing`` file that shmbridge wrote, and not a user's file of that name."""
    return first_bytes(path) == _MISSING_MARK.encode()[:FIRST_BYTES]
