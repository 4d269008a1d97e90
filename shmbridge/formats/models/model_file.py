"""Saving and loading models."""

import os
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats import interop
from shmbridge.formats.arrays import archive
from shmbridge.formats.atomic import PathLike, replacing
from shmbridge.formats.models.families import family_of
from shmbridge.formats.reader import InputFile, Source
from shmbridge.formats.readers import reader_for
from shmbridge.formats.sidecars import read_labels
from shmbridge.formats.text.blocks import blaming
from shmbridge.tensor import Fitted, Labels
from shmbridge.tensor.models.alignment import aligned


def save_model(model: Fitted, path: PathLike) -> None:
    """Write `model` atomically, to exactly this name."""
    with replacing(path) as file:
        archive.write_archive(model, file)


def load_model(path: PathLike) -> Fitted:
    """Read a model file, or ktensor text."""
    with blaming(path):
        reader = reader_for(file := InputFile(Source(path)))
        if not (reader.holds_models and reader.read):
            raise InputError("expected a model: an .npz file, or ktensor text")
        if not isinstance(model := reader.read(file), Fitted):
            raise InputError("expected a model, found a tensor")
    if not reader.holds_labels:
        model.labels = read_labels(path, None, model.shape, model.labels.base)
    return model


def as_model(source: Any) -> Fitted:
    """From a file, a CP or Tucker model of pyttb or TensorLy, or a pair of weights and factors."""
    return load_model(source) if isinstance(source, str | os.PathLike) else interop.model_from(source)


def as_guess(source: Any, labels: Labels | None = None) -> Fitted | None:
    """With its rows in the order of the tensor's `labels`."""
    if source is None:
        return None
    guess = as_model(source)
    family = family_of(guess)
    if not family.can_be_guess:
        raise InputError(f"an initial guess must be a CP or a Tucker model, and this one is {family.name}")
    return aligned(guess, labels) if labels else guess
