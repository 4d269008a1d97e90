"""Models as ``.npz`` files that `numpy.load` opens without pickle."""

import json
import os
import zipfile
import zlib
from typing import Any

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike, replacing
from shmbridge.tensor.model import Model

FORMAT_VERSION = 1


def save_model(model: Model, path: PathLike) -> None:
    """Write `model` atomically, to exactly this name."""
    members: dict[str, Any] = {"format_version": FORMAT_VERSION, "report": model.report_json(), **model.arrays()}
    with replacing(path) as file:
        np.savez(file, **members)


def as_model(source: Model | PathLike | None) -> Model | None:
    if source is None or isinstance(source, Model):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a Model or the name of a model file, found {type(source).__name__}")
    return load_model(source)


def load_model(path: PathLike) -> Model:
    """Read a model file. Only the weights and factors are required, so any program can write a guess."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as members:
            if (version := int(members.get("format_version", FORMAT_VERSION))) > FORMAT_VERSION:
                raise InputError(f"it has model format {version}, and this shmbridge reads up to {FORMAT_VERSION}")
            return Model.from_arrays(members, json.loads(str(members.get("report", "{}"))))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot use {path} as a model: {error}") from None
