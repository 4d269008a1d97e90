"""Matrix Market text that leaves something out: one triangle of a symmetric or skew matrix, or a pattern's values."""

import io
import math

from shmbridge.errors import InputError
from shmbridge.formats.interop import as_tensor
from shmbridge.formats.libraries import library
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.tensor import Labels, Tensor


def _read(file: InputFile) -> Tensor:
    preamble, blocks = file.text
    shape, body, entries = preamble.shape or (), list(blocks), preamble.entries
    text = b"".join(block.data for block in body)
    if (math.prod(shape) // 4 if entries is None else entries) > len(text):  # before any room is made for them
        raise InputError("it holds fewer entries than it declares")
    sizes = " ".join(map(str, [*shape, *[entries] * (entries is not None)]))
    head = f"%%{preamble.format}" + "\n%" * (body[0].first_line - 3) + f"\n{sizes}\n"  # so lines keep their numbers
    try:
        tensor = as_tensor(library("scipy.io").mmread(io.BytesIO(head.encode() + text + b"\n")))
    except (ValueError, OverflowError) as error:
        raise InputError(str(error)) from None
    tensor.labels = Labels(tensor.shape, base=1)
    return tensor


PACKED = FileReader(
    lambda file: file.text[0].format.startswith("MatrixMarket"), _read, takes=("encoding",), reads_once=True
)
