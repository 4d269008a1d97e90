"""What a user must hear about a model before trusting it."""

from collections.abc import Iterator

from shmbridge.solvers.options import Options
from shmbridge.solvers.settings import spelled
from shmbridge.tensor import Fitted
from shmbridge.tensor.models.cancelling import in_words


def caveats(model: Fitted, options: Options) -> Iterator[str]:
    """Of a fit that ran to its end."""
    if model.stop_reason == "max_iters" and options.max_iters and options.stops_when_settled:
        yield (
            f"the fit is not finished: its components still moved at {options.method.unit} {options.max_iters:,}. "
            f"To go on, give this model as {spelled('init')}, or raise {spelled('max_iters')}"
        )
    if columns := model.report.get("cancelling"):
        yield (
            f"{in_words(columns)}, and cannot be read as separate patterns. "
            f"A lower rank, {spelled('nonneg')} or {spelled('ridge')} may avoid that"
        )
