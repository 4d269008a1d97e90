"""What the families of the Tucker forms say alike."""

from typing import TypeVar

from shmbridge.formats.models.family import Family
from shmbridge.tensor.models.compressed import Compressed

CompressedT = TypeVar("CompressedT", bound=Compressed)


class CompressedFamily(Family[CompressedT]):
    def quality(self, model: CompressedT) -> dict[str, str]:
        lines = {"compression": f"{model.compression:,.1f} numbers of the data for each in the model"}
        if model.is_ours and model.error is not None:
            lines["error"] = f"{model.error:.6g}, relative to the norm"
        return lines | ({"worst slice": words} if (words := far_off_in_words(model)) else {})


def far_off_in_words(model: Compressed) -> str | None:
    """The slice that is far above the tolerance, if there is one."""
    mode = model.report.get("far_off_mode") if model.is_ours else None
    if mode is None:
        return None
    worst, labels = model.report["worst_slices"][mode], model.labels
    return f"{labels.names[mode]} {labels.text(mode, worst['index'])} has an error of {worst['error']:.3g}"
