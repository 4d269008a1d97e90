"""What a user must hear about a model before trusting it."""

import math
from collections.abc import Iterator

from shmbridge.errors import spelled
from shmbridge.formats.models.compressed import far_off_in_words
from shmbridge.solvers.core.task.options import Options
from shmbridge.tensor import Fitted
from shmbridge.tensor.labels.labels import printable
from shmbridge.tensor.models.cancelling import in_words
from shmbridge.tensor.models.compressed import Compressed

FEW_CELLS, LITTLE = 0.1, 0.5  # the shares that are listed, and that are explained


def caveats(model: Fitted, options: Options) -> Iterator[str]:
    """Of a fit that ran to its end."""
    if model.stop_reason == "max_iters" and options.max_iters and options.stops_when_settled:
        yield (
            f"the fit is not finished: its components still moved at {options.method.unit} {options.max_iters:,}. "
            f"To go on, give this model as {spelled('init')}, or raise {spelled('max_iters')}"
        )
    if model.stop_reason == "diverged":
        yield (
            f"the fit ended worse than it began, so this is its best model, of {options.method.unit} "
            f"{len(model.history):,}. Another {spelled('seed')} or a lower rank may finish"
        )
    if columns := model.report.get("cancelling"):
        cures = ["A lower rank", *(spelled(name) for name in ("nonneg", "ridge") if name in options.method.settings)]
        yield f"{in_words(columns)}, and cannot be read as separate patterns. {' or '.join(cures)} may avoid that"
    if isinstance(model, Compressed):
        yield from _of_compression(model, options)
    if _may_be_ratings(model, options):
        yield (
            f"this explains only {model.report['explained']:.0%} of the variance, since the many cells that are not "
            "listed count as zeros. If they are unknown, as in a table of ratings, use `missing='unlisted'`. "
            "For counts, use `loss='poisson'`"
        )


def _of_compression(model: Compressed, options: Options) -> Iterator[str]:
    if (sizes := model.report["bytes"])["model"] > sizes["data"]:
        cure = f"A larger {spelled('tol')}" if options.error_bound else f"A lower {spelled('rank')}"
        yield f"the model has {sizes['model']:,} bytes, and its data only {sizes['data']:,}. {cure} makes it smaller"
    if (words := far_off_in_words(model)) and options.scale is None:
        yield (
            f"the whole tensor meets the tolerance, but {printable(words)}. To give that mode's slices equal weight, "
            f"use {spelled('scale', model.report['far_off_mode'])}"
        )


def _may_be_ratings(model: Fitted, options: Options) -> bool:
    report = model.report
    is_very_sparse = report["kind"] == "sparse" and report["nnz"] < FEW_CELLS * math.prod(report["shape"])
    has_zeros = not getattr(options.missing, "unlisted", False)
    return bool(options.loss.is_least_squares and is_very_sparse and has_zeros and report.get("explained", 1) < LITTLE)
