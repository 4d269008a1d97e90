"""Saving and loading models."""

import os
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats import interop
from shmbridge.formats.arrays import archive
from shmbridge.formats.atomic import PathLike, replacing
from shmbridge.formats.label_files import read_labels
from shmbridge.formats.models.families import family_of
from shmbridge.formats.text import blocks as text
from shmbridge.formats.text.header import split_header
from shmbridge.tensor.labels.labels import Labels
from shmbridge.tensor.models.alignment import aligned
from shmbridge.tensor.models.cp import Model
from shmbridge.tensor.models.fitted import Fitted


def save_model(model: Fitted, path: PathLike) -> None:
    """Write `model` atomically, to exactly this name."""
    with replacing(path) as file:
        archive.write_archive(model, file)


def load_model(path: PathLike) -> Fitted:
    """Read a model file, or ktensor text."""
    with text.blaming(path):
        if text.first_bytes(path).startswith(archive.MAGIC):
            if not isinstance(content := archive.read_archive(path), Fitted):
                raise InputError("expected a model, found a tensor")
            return content
        header, rest = split_header(text.blocks(path))
        if header.format != "ktensor" or not header.shape:
            raise InputError("expected a model: an .npz file, or ktensor text")
        from shmbridge.formats.text.number_lists import read_ktensor  # loads pyarrow

        model = read_ktensor(header.shape, rest)
    model.labels = read_labels(path, None, model.shape, base=1)
    return model


def as_model(source: Any) -> Fitted:
    """From a file, pyttb's ktensor, TensorLy's CPTensor, or a pair of weights and factors."""
    return load_model(source) if isinstance(source, str | os.PathLike) else interop.model_from(source)


def as_guess(source: Any, labels: Labels | None = None) -> Model | None:
    """With its rows in the order of the tensor's `labels`."""
    if source is not None and not isinstance(source := as_model(source), Model):
        raise InputError(f"an initial guess must be a CP model, and this one is {family_of(source).name}")
    return aligned(source, labels) if source and labels else source
