"""Taking the text of a user's file a block of whole lines at a time."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.opening import chunks

HEAD_BYTES = 1 << 18  # in which any preamble lies
BLOCK_BYTES = 4 << 20  # also the longest line
NOT_TEXT = "this is not UTF-8 text"
OTHER_TEXT = f"{NOT_TEXT}; name its `encoding`, which for a Windows spreadsheet is often `encoding='cp1252'`"

_LINE_END, _LOOK = re.compile(rb"\r\n|\r|\n"), 4096  # and the bytes in which one is sought at a time


class Block(NamedTuple):
    """Whole lines of a file, and the number of the first."""

    data: bytes
    first_line: int

    def lines(self) -> list[str]:
        return self.data.decode("utf-8-sig", errors="replace").split("\n")


@contextmanager
def blaming(path: PathLike) -> Iterator[None]:
    """Put the file's name on whatever goes wrong while it is read."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {os.strerror(error.errno) if error.errno else error}") from None


def _chunks(path: PathLike, encoding: str | None) -> Iterator[bytes]:
    return chunks(path, min(HEAD_BYTES, BLOCK_BYTES), BLOCK_BYTES, encoding)


def _chunks_between(path: PathLike, start: int, stop: int) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        for place in range(start, stop, BLOCK_BYTES):
            yield os.pread(file.fileno(), min(BLOCK_BYTES, stop - place), place)


def line_start(path: PathLike, place: int, lines: int = 1) -> int:
    """Of a file that is not compressed: where the next line begins, at or after `place`; or the one so many on."""
    with open(path, "rb", buffering=0) as file:
        while lines and len(data := os.pread(file.fileno(), _LOOK + 1, max(place - 1, 0))) > 1:
            ends = [found.end() for found in _LINE_END.finditer(data) if found.start() < _LOOK]
            if len(ends) >= lines:
                return max(place - 1, 0) + ends[lines - 1]
            is_split = data[_LOOK - 1 :] == b"\r\n"
            place, lines = max(place - 1, 0) + _LOOK + is_split + 1, lines - len(ends)
        return os.fstat(file.fileno()).st_size if lines else place


def whole(path: PathLike) -> bytes:
    return b"".join(_chunks(path, None))


def blocks(
    path: PathLike, span: tuple[int, int] | None = None, line: int = 1, encoding: str | None = None
) -> Iterator[Block]:
    """About `BLOCK_BYTES` at a time, with every line end as LF. A `span` of plain bytes begins with that `line`."""
    rest = b""
    for chunk in _chunks_between(path, *span) if span else _chunks(path, encoding):
        data = rest + chunk
        # A final CR may be half of a CRLF, so it waits for the next block.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if len(data) - end > BLOCK_BYTES:
            raise InputError(f"a line is longer than {BLOCK_BYTES >> 20} MiB, so this is not a tensor's text")
        text, rest = data[:end], data[end:]
        if b"\r" in text:
            text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        yield Block(text, line)
        line += text.count(b"\n")
    yield Block(rest.rstrip(b"\r"), line)


def line_at(path: PathLike, start: int) -> int:
    """The number of the line that begins there."""
    *_, line = (block.first_line for block in blocks(path, (0, start)))
    return line + (b"".join(_chunks_between(path, max(start - 1, 0), start)) == b"\r")
