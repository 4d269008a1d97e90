"""This module has the command `convert`, which writes a tensor or a model in another format."""

import logging
from pathlib import Path
from types import EllipsisType
from typing import Annotated, Any

from typer import Argument, Option

from shmbridge.cli import options
from shmbridge.errors import InputError
from shmbridge.formats import writers
from shmbridge.formats.atomic import check_writable
from shmbridge.formats.reader import Source
from shmbridge.jobs.read import read_content
from shmbridge.parallel.team import Team
from shmbridge.tensor import Fitted, Tensor
from shmbridge.tensor.boxes.box import format_shape
from shmbridge.tensor.models.rebuilt import Rebuilt

log = logging.getLogger(__name__)


@options.with_input_options
def convert(
    source: Annotated[Path, Argument(metavar="IN", help="A tensor, a table with --modes, or a model.")],
    target: Annotated[Path, Argument(metavar="OUT", help=".tns: FROSTT, .txt: Tensor Toolbox, .npz or .npy: binary.")],
    *,
    to: Annotated[str | None, Option(metavar="FORMAT", help=f"One of {', '.join(writers.WRITERS)}.")] = None,
    cells: Annotated[
        str | None, Option("--slice", metavar="3,:,10:20", help="Of a model: rebuild only these cells, as in numpy.")
    ] = None,
    reading: dict[str, Any],
) -> None:
    """Write a tensor or a model in another format. As .npy, a model is the data that it predicts."""
    options.refuse_to_overwrite(target, source)
    if writers.format_for(target, to) != "npy" and cells is not None:
        raise InputError(f"--slice rebuilds a model's data as .npy, and {target} is not that")
    check_writable(target)
    content = read_content(Source(source, **reading), Team())
    if cells is not None:
        content = _rebuilt(content, cells)
    writers.write(content, target, to)
    log.info("wrote %s", target)


def _rebuilt(content: Tensor | Fitted, cells: str) -> Tensor:
    """Return a model's predictions at the `cells`, which are written as numpy's indices are: ``3,:,10:20``."""
    if not isinstance(content, Fitted):
        raise InputError("--slice applies to a model, and this file holds a tensor")
    try:
        key = tuple(_parse_index(word.strip()) for word in cells.strip("[] ").split(","))
    except (ValueError, TypeError):
        raise InputError(
            f"--slice takes an index or a range for each mode, as in 3,:,10:20; found {cells!r:.80}"
        ) from None
    rebuilt = Rebuilt.of(content, key)
    if 0 in rebuilt.shape:
        raise InputError(f"--slice {cells} has no cell of a {format_shape(content.shape)} model")
    return rebuilt.as_tensor()


def _parse_index(word: str) -> int | slice | EllipsisType:
    """Return one mode's index from a text such as ``3``, ``10:20`` or ``...``."""
    if ":" in word:
        bounds = [int(bound) if bound.strip() else None for bound in word.split(":")]
        return slice(*bounds)
    return ... if word == "..." else int(word)
