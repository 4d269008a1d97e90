"""Files beside a tensor's, for what its format has no place for: ``NAME.labels/*.map`` and ``FILE.missing``."""

import json
import logging
import math
import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike, replacing
from shmbridge.formats.missing.listing import read_listing
from shmbridge.formats.opening import FIRST_BYTES, first_bytes, split_name
from shmbridge.formats.text.blocks import NOT_TEXT, blaming, whole
from shmbridge.tensor import Labels, Shape, SparseTensor
from shmbridge.tensor.labels import timekeeping
from shmbridge.tensor.labels.labels import default_names, loosely
from shmbridge.tensor.missing import OwnMissing, Unlisted

log = logging.getLogger(__name__)

_MISSING_MARK = "# shmbridge: the missing cells, counted from 1"
_UNLISTED_MARK = "# the unlisted cells are "
_TIMEKEEPING_FILE = "timekeeping.json"
_FILE_NAME = re.compile(r"mode-?(\d+)(?:-(.+))?\.map(?:\.gz|\.bz2|\.zst|\.xz)?", re.IGNORECASE)


def _labels_folder(path: PathLike) -> Path:
    return Path(f"{split_name(path)[0]}.labels")


def stem_for(name: str, mode: int) -> str:
    """The mode's name is in it, with what a file system or a shell would mind written as in a URL."""
    safe = re.sub(r"[^\w.~ -]|^ | $", lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), name)
    if len(safe.encode()) > 200:
        raise InputError(f"the mode name {name!r:.80} is too long for a file's name")
    return f"mode-{mode + 1}" + ("" if safe == default_names(mode + 1)[mode] else f"-{safe}")


def read_labels(source: PathLike, folder: PathLike | None, shape: Shape, base: int, may_grow: bool = False) -> Labels:
    """From `folder`, or the one beside `source`. With `may_grow`, more labels than indices lengthen a mode."""
    if folder is None:
        folder = _labels_folder(source)
        if not folder.is_dir():
            return Labels(shape, base=base)
    names, lengths = list(default_names(len(shape))), list(shape)
    texts: dict[int, list[str] | None] = {}
    with blaming(folder):
        files = [(path, match) for path in sorted(Path(folder).iterdir()) if (match := _FILE_NAME.fullmatch(path.name))]
        if not files:
            raise InputError("expected files named like mode-1.map or mode-1-date.map, found none")
    for path, match in files:
        with blaming(path):
            if not 0 <= (mode := int(match[1]) - 1) < len(shape) or mode in texts:
                raise InputError(f"expected at most one file for each of the modes 1 to {len(shape)}")
            names[mode] = unquote(match[2] or names[mode])
            texts[mode] = lines = _read_lines(path, names[mode], shape[mode]) or None
            if lines and len(lines) > shape[mode] and may_grow:
                extra = len(lines) - shape[mode]
                log.warning("%s has %d labels, so the mode ends with %d empty slices", path, len(lines), extra)
                lengths[mode] = len(lines)
    with blaming(folder):
        per_mode = {name: texts.get(mode) for mode, name in enumerate(names)}
        return Labels(tuple(lengths), per_mode, base, _read_timekeeping(Path(folder, _TIMEKEEPING_FILE)))


def _read_timekeeping(path: Path) -> timekeeping.ByMode:
    try:
        return timekeeping.from_data(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name}: {error}") from None


def _read_lines(path: Path, name: str, length: int) -> list[str]:
    try:
        lines = [line.strip() for line in re.split(r"\r\n?|\n", whole(path).decode("utf-8-sig"))]
    except UnicodeDecodeError:
        raise InputError(NOT_TEXT) from None
    filled = list(filter(None, lines))
    if len(filled) >= length or not filled:
        lines = filled
    else:  # blank lines are empty labels
        lines = lines[:-1] if not lines[-1] else lines
        lines = lines[:length] if not any(lines[length:]) else lines
    return lines[1:] if len(lines) > length and loosely(lines[0]) == loosely(name) else lines


def labels_to_write(path: PathLike, labels: Labels) -> dict[Path, bytes]:
    """The files that put `labels` beside `path`. Labels that are there already may be another file's, and must stay."""
    if (folder := _labels_folder(path)).exists():
        with suppress(InputError):
            present = read_labels(path, None, labels.shape, labels.base)
            if (present, present.timekeeping) == (labels, labels.timekeeping):
                return {}
        raise InputError(f"{folder} holds other labels, which {path} would get; choose another name, or remove it")
    files = {}
    if labels.timekeeping:
        files[folder / _TIMEKEEPING_FILE] = json.dumps(timekeeping.as_data(labels.timekeeping)).encode()
    for mode, texts in enumerate(() if labels.are_plain else labels.by_name().values()):
        if broken := next((text for text in texts or () if "\n" in text or "\r" in text), None):
            raise InputError(f"a .map file cannot hold the label {broken!r:.80}; write an .npz file instead")
        lines = "".join(f"{text}\n" for text in texts or ())
        files[folder / f"{stem_for(labels.names[mode], mode)}.map"] = lines.encode()
    return files


def write_label_files(files: dict[Path, bytes]) -> None:
    for path, content in files.items():
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as file:
            file.write(content)


def read_own_missing(source: PathLike, shape: Shape, with_cells: bool) -> OwnMissing:
    """Return what ``FILE.missing`` says. Of several procs, only the first reads the cells."""
    path, labels = Path(f"{os.fspath(source)}.missing"), Labels(shape, base=1)
    if not _is_ours(path):
        return OwnMissing()
    with blaming(path), open(path, errors="replace") as file:
        said = [line.strip() for line in islice(file, 3)][1:]
        unlisted = Unlisted.ZEROS
        if said and said[0].startswith(_UNLISTED_MARK):
            unlisted = Unlisted.named(said.pop(0).removeprefix(_UNLISTED_MARK))
    if not (with_cells and any(said)):
        return OwnMissing(unlisted=unlisted)
    return OwnMissing(read_listing(path, labels).missing(labels).cells, unlisted)


def write_own_missing(target: PathLike, tensor: SparseTensor | None) -> None:
    path = Path(f"{os.fspath(target)}.missing")
    if tensor and tensor.own_missing.says_anything and tensor.nnz < math.prod(tensor.shape):
        header = [_MISSING_MARK] + [_UNLISTED_MARK + tensor.unlisted] * (tensor.unlisted != Unlisted.ZEROS)
        with replacing(path) as file:
            np.savetxt(file, tensor.missing_cells.T + 1, "%d", header="\n".join(header), comments="")
        log.warning("wrote its missing cells to %s; other programs will take them for zeros", path)
    elif _is_ours(path):  # of the file that was replaced
        path.unlink()


def _is_ours(path: Path) -> bool:
    return first_bytes(path) == _MISSING_MARK.encode()[:FIRST_BYTES]
