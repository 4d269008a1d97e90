"""Our own files, of a model or a tensor: ``.npz`` archives that `numpy.load` opens without pickle."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.tensor.box import Shape, checked_shape
from shmbridge.tensor.dense import DenseTensor, Tensor
from shmbridge.tensor.fitted import Fitted
from shmbridge.tensor.labels import Labels, default_names
from shmbridge.tensor.model import Model
from shmbridge.tensor.sparse import SparseTensor
from shmbridge.tensor.tucker import HtModel

FORMAT_VERSION = 1
MAGIC = b"PK\x03\x04"


def write_archive(content: Tensor | Fitted, file: BinaryIO) -> None:
    members: dict[str, Any] = {"format_version": FORMAT_VERSION, **_label_members(content.labels)}
    if isinstance(content, Fitted):
        members |= {"report": content.report_json(), **content.arrays()}
    elif isinstance(content, DenseTensor):
        members["array"] = content.array
    else:
        members |= {"shape": content.shape, "coords": content.coords, "values": content.values}
    np.savez(file, **members)


def read_archive(path: PathLike) -> Tensor | Fitted:
    """Only the arrays are required, so that any program can write a guess or a tensor."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as members:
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
        return SparseTensor(members["coords"], members["values"], checked_shape(members["shape"].tolist()))
    if "array" in names:
        return DenseTensor(members["array"])
    return (HtModel if "leaf_0" in names else Model).from_arrays(members, json.loads(str(members.get("report", "{}"))))


def _label_members(labels: Labels) -> dict[str, Any]:
    members: dict[str, Any] = {"index_base": labels.base} if labels.base else {}
    if not labels.are_plain:
        members["mode_names"] = labels.names
        members |= {f"labels_{mode}": texts for mode, texts in enumerate(labels.by_name().values()) if texts}
    return members


def _labels(members: Mapping[str, Any], shape: Shape) -> Labels:
    names = members["mode_names"].tolist() if "mode_names" in members else default_names(len(shape))
    texts = (members[name].tolist() if (name := f"labels_{mode}") in members else None for mode in range(len(names)))
    return Labels(shape, dict(zip(names, texts, strict=True)), int(members.get("index_base", 0)))
