"""This module words the warnings that a user must read before trusting a model."""

import math
from collections.abc import Iterator

from shmbridge.errors import as_keyword
from shmbridge.formats.models.compressed import far_off_in_words
from shmbridge.solvers.core.task.options import Options
from shmbridge.tensor import Fitted
from shmbridge.tensor.labels.labels import printable
from shmbridge.tensor.models.cancelling import in_words
from shmbridge.tensor.models.compressed import Compressed
from shmbridge.tensor.models.undetermined import undetermined_in_words

# A least-squares fit that is under both of these shares has probably taken unknown cells for zeros.
FEW_CELLS_LISTED = 0.1  # of all cells
LITTLE_EXPLAINED = 0.5  # of the variance


def caveats(model: Fitted, options: Options) -> Iterator[str]:
    """Yield each warning that applies to the model of a fit that was not interrupted."""
    if model.stop_reason == "max_iters" and options.max_iters and options.stops_when_settled:
        yield (
            f"the fit is not finished: its components still moved at {options.method.unit} {options.max_iters:,}. "
            f"To go on, give this model as {as_keyword('init')}, or raise {as_keyword('max_iters')}"
        )
    if model.stop_reason == "diverged":
        yield (
            f"the fit ended worse than it began, so this is its best model, of {options.method.unit} "
            f"{len(model.history):,}. Another {as_keyword('seed')} or a lower rank may finish"
        )
    cancelling = model.report.get("cancelling")
    if cancelling:
        settings = [as_keyword(name) for name in ("nonneg", "ridge") if name in options.method.settings]
        remedies = " or ".join(["A lower rank", *settings])
        yield f"{in_words(cancelling)}, and cannot be read as separate patterns. {remedies} may avoid that"
    if clause := undetermined_in_words(model):
        remedies = f"a lower rank, several {as_keyword('starts')}, or a lower {as_keyword('tol')}"
        yield f"{clause}: others would fit about as well. Try {remedies}"
    if isinstance(model, Compressed):
        yield from _compression_caveats(model, options)
    if _may_be_ratings(model, options):
        yield (
            f"this explains only {model.report['explained']:.0%} of the variance, since the many cells that are not "
            "listed count as zeros. If they are unknown, as in a table of ratings, use `missing='unlisted'`. "
            "For counts, use `loss='poisson'`"
        )


def _compression_caveats(model: Compressed, options: Options) -> Iterator[str]:
    """Yield a warning if a Tucker form is larger than its data, or if some of its slices miss the tolerance by far."""
    sizes = model.report["bytes"]
    if sizes["model"] > sizes["data"]:
        remedy = f"A larger {as_keyword('tol')}" if options.error_bound else f"A lower {as_keyword('rank')}"
        yield f"the model has {sizes['model']:,} bytes, and its data only {sizes['data']:,}. {remedy} makes it smaller"
    far_off = far_off_in_words(model)
    if far_off and options.scale is None:
        yield (
            f"the whole tensor meets the tolerance, but {printable(far_off)}. To give that mode's slices equal weight, "
            f"use {as_keyword('scale', model.report['far_off_mode'])}"
        )


def _may_be_ratings(model: Fitted, options: Options) -> bool:
    """Return whether the fit looks like one of ratings, whose unlisted cells are unknown but were taken as zeros."""
    report = model.report
    is_very_sparse = report["kind"] == "sparse" and report["nnz"] < FEW_CELLS_LISTED * math.prod(report["shape"])
    unlisted_are_zeros = not getattr(options.missing, "unlisted", False)
    if "mean_cell_weight" in report:  # Whoever weighs the listed cells against the others has thought of those.
        return False
    if not (options.loss.is_least_squares and is_very_sparse and unlisted_are_zeros):
        return False
    return bool(report.get("explained", 1) < LITTLE_EXPLAINED)
