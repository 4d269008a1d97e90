"""The table of model families."""

from collections.abc import Collection
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats.models.cp import Cp
from shmbridge.formats.models.family import Family
from shmbridge.formats.models.hierarchical import HierarchicalTucker
from shmbridge.formats.models.tucker import Tucker
from shmbridge.tensor import Fitted

FAMILIES: list[Family[Any]] = [Cp(), HierarchicalTucker(), Tucker()]


def family_of(model: Fitted) -> Family[Any]:
    for family in FAMILIES:
        if isinstance(model, family.model_type):
            return family
    raise InputError(f"expected a model of a known family, found {type(model).__name__}")


def family_with(arrays: Collection[str]) -> Family[Any]:
    """By the names of a model's arrays. If they tell none, the first family will say what is lacking."""
    return next((family for family in FAMILIES if family.mark in arrays), FAMILIES[0])
