"""This module has the table of the families of models, and finds the family of a model or a file."""

from collections.abc import Collection
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats.models.cp import CpFamily
from shmbridge.formats.models.family import Family
from shmbridge.formats.models.hierarchical import HtFamily
from shmbridge.formats.models.tucker import TuckerFamily
from shmbridge.tensor import Fitted

FAMILIES: list[Family[Any]] = [CpFamily(), HtFamily(), TuckerFamily()]


def family_of(model: Fitted) -> Family[Any]:
    """Return the family to which a model belongs, or refuse a model of an unknown class."""
    for family in FAMILIES:
        if isinstance(model, family.model_type):
            return family
    raise InputError(f"expected a model of a known family, found {type(model).__name__}")


def family_with(arrays: Collection[str]) -> Family[Any]:
    """Return the family of a model whose `arrays` have these names.

    If the names show no family, return the first, whose `from_arrays` will then say what is lacking.
    """
    return next((family for family in FAMILIES if family.marker_array in arrays), FAMILIES[0])
