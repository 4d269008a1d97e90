"""Save and load models, and accept a model in any of the forms in which users have one."""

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
from shmbridge.formats.text.blocks import naming_in_errors
from shmbridge.tensor import Fitted, Labels
from shmbridge.tensor.models.alignment import aligned


def save_model(model: Fitted, path: PathLike) -> None:
    """Save a model of any family as an .npz archive, with its labels and its report.

    The file gets exactly this name, without an added suffix. It appears whole or not at all, and replaces any file
    that was there.
    """
    with replacing(path) as file:
        archive.write_archive(model, file)


def load_model(path: PathLike) -> Fitted:
    """Return the model in a file that `save_model` wrote, or in Tensor Toolbox's ktensor text.

    The result is a `Model`, a `TuckerModel` or an `HtModel`. Text holds no labels, so they are read from the .map
    files that go with it, if there are any. An InputError is raised if the file holds no model.
    """
    with naming_in_errors(path):
        file = InputFile(Source(path))
        reader = reader_for(file)
        if not (reader.holds_models and reader.read):
            raise InputError("expected a model: an .npz file, or ktensor text")
        model = reader.read(file)
        if not isinstance(model, Fitted):
            raise InputError("expected a model, found a tensor")
    if not reader.holds_labels:
        model.labels = read_labels(path, None, model.shape, model.labels.base)
    return model


def as_model(source: Any) -> Fitted:
    """Return `source` as a model of shmbridge's.

    `source` may be such a model already, the path of a file for `load_model`, a CP or Tucker model of pyttb or
    TensorLy, or a pair of weights and factors.
    """
    return load_model(source) if isinstance(source, str | os.PathLike) else interop.model_from(source)


def as_guess(source: Any, labels: Labels | None = None) -> Fitted | None:
    """Return `source` as a model from which a fit can start, or None if `source` is None.

    Given the `labels` of the tensor, the model's modes and rows are put in their order.
    """
    if source is None:
        return None
    guess = as_model(source)
    family = family_of(guess)
    if not family.can_be_guess:
        raise InputError(f"an initial guess must be a CP or a Tucker model, and this one is {family.name}")
    return aligned(guess, labels) if labels else guess
