"""Our own files, of a model or a tensor: ``.npz`` archives that `numpy.load` opens without pickle."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.models.families import family_with
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.tensor import DenseTensor, Fitted, Labels, Shape, SparseTensor, Tensor
from shmbridge.tensor.boxes.box import checked_shape
from shmbridge.tensor.labels.labels import default_names

FORMAT_VERSION = 2  # a file that needs nothing of it is written as version 1
MOST_PADDING = 1 << 16  # characters, beyond three times the labels' own


def write_archive(content: Tensor | Fitted, file: BinaryIO) -> None:
    members: dict[str, Any] = _label_members(content.labels)
    if isinstance(content, Fitted):
        members |= {"report": content.report_json(), **content.arrays()}
    elif isinstance(content, DenseTensor):
        members["array"] = content.array
    else:
        members |= {"shape": content.shape, "coords": content.coords, "values": content.values}
        members |= {"missing_cells": content.missing_cells} if content.missing_cells.size else {}
    is_newer = any(
        name.startswith(("packed_labels_", "missing_cells", "variance_", "stream_state")) for name in members
    )
    np.savez(file, format_version=FORMAT_VERSION if is_newer else 1, **members)


def _read(file: InputFile) -> Tensor | Fitted:
    """Only the arrays are required, so that any program can write a guess or a tensor."""
    try:
        with open(file.path, "rb") as stream, np.lib.npyio.NpzFile(stream) as members:
            if (version := int(members.get("format_version", FORMAT_VERSION))) > FORMAT_VERSION:
                raise InputError(f"it has format {version}, and this shmbridge reads up to {FORMAT_VERSION}")
            content = _content(members)
            content.labels = _labels(members, content.shape)
            return content
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(str(error)) from None


def _content(members: Mapping[str, Any]) -> Tensor | Fitted:
    names = set(members)
    if {"coords", "values", "shape"} <= names:
        shape, missing = checked_shape(members["shape"].tolist()), members.get("missing_cells")
        return SparseTensor(members["coords"], members["values"], shape, missing_cells=missing)
    if "array" in names:
        return DenseTensor(members["array"])
    model_type: type[Fitted] = family_with(names).model_type
    return model_type.from_arrays(members, json.loads(str(members.get("report", "{}"))))


def _label_members(labels: Labels) -> dict[str, Any]:
    members: dict[str, Any] = {"index_base": labels.base} if labels.base else {}
    if not labels.are_plain:
        members["mode_names"] = labels.names
    for mode, texts in enumerate(labels):
        lengths = list(map(len, texts or ()))
        if len(lengths) * max(lengths, default=0) > 4 * sum(lengths) + MOST_PADDING:  # numpy pads all to the longest
            packed = "\0".join(texts or ()).encode(errors="surrogatepass")
            members[f"packed_labels_{mode}"] = np.frombuffer(packed, np.uint8)
        elif texts:
            members[f"labels_{mode}"] = texts
    return members


def _labels(members: Mapping[str, Any], shape: Shape) -> Labels:
    names = members["mode_names"].tolist() if "mode_names" in members else default_names(len(shape))
    texts = (_texts(members, mode) for mode in range(len(names)))
    return Labels(shape, dict(zip(names, texts, strict=True)), int(members.get("index_base", 0)))


def _texts(members: Mapping[str, Any], mode: int) -> Any:
    if (name := f"packed_labels_{mode}") in members:
        return members[name].tobytes().decode(errors="surrogatepass").split("\0")
    return members[name].tolist() if (name := f"labels_{mode}") in members else None


NPZ = FileReader(lambda file: file.start.startswith(b"PK\x03\x04"), _read, holds_models=True, holds_labels=True)
