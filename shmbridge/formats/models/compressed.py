"""This module has what the records of Tucker and hierarchical Tucker models share."""

from typing import TypeVar

from shmbridge.formats.models.family import Family
from shmbridge.tensor.models.compressed import Compressed

CompressedT = TypeVar("CompressedT", bound=Compressed)


class CompressedFamily(Family[CompressedT]):
    """A CompressedFamily is one whose models are judged by their compression and their error."""

    def quality(self, model: CompressedT) -> dict[str, str]:
        lines = {"compression": f"{model.compression:,.1f} numbers of the data for each in the model"}
        if model.is_ours and model.error is not None:
            lines["error"] = f"{model.error:.6g}, relative to the norm"
        if worst_slice := far_off_in_words(model):
            lines["worst slice"] = worst_slice
        return lines


def far_off_in_words(model: Compressed) -> str | None:
    """Return a clause that names a slice whose error is far above the fit's tolerance, or None if there is none."""
    mode = model.report.get("far_off_mode") if model.is_ours else None
    if mode is None:
        return None
    worst = model.report["worst_slices"][mode]
    label = model.labels.text(mode, worst["index"])
    return f"{model.labels.names[mode]} {label} has an error of {worst['error']:.3g}"
