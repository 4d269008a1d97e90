"""Read the text of a user's file in blocks of whole lines."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.opening import chunks

# The size of a file's first block. It holds any preamble, and is small because some callers want nothing more.
HEAD_BYTES = 1 << 18
# The size of each later block, which bounds the text that one parser holds. No line may be longer.
BLOCK_BYTES = 4 << 20
# The bytes that `line_start` searches at a time. One page of a file nearly always holds the end of a line.
_SEARCH_BYTES = 4096

NOT_TEXT = "this is not UTF-8 text"
NAME_THE_ENCODING = f"{NOT_TEXT}; name its `encoding`, which for a Windows spreadsheet is often `encoding='cp1252'`"

_LINE_END = re.compile(rb"\r\n|\r|\n")


class TextBlock(NamedTuple):
    """A TextBlock is a run of whole lines of a file, with the number of its first line."""

    data: bytes
    first_line: int

    def lines(self) -> list[str]:
        return self.data.decode("utf-8-sig", errors="replace").split("\n")


@contextmanager
def naming_in_errors(path: PathLike) -> Iterator[None]:
    """Put the file's name on whatever goes wrong while it is read."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise InputError(f"cannot read {path}: {reason}") from None


def read_bytes(path: PathLike) -> bytes:
    """Return all of a file's content, decompressed."""
    return b"".join(_chunks(path, None))


def blocks(
    path: PathLike, span: tuple[int, int] | None = None, first_line: int = 1, encoding: str | None = None
) -> Iterator[TextBlock]:
    """Yield a file's text in blocks of about `BLOCK_BYTES`, with every line end turned into LF.

    The last block holds what follows the last line end, so it is often empty. A `span` (start, stop) picks a range
    of bytes of a file that is not compressed, and `first_line` is then the number of the line at its start.
    """
    line = first_line
    unfinished = b""
    for chunk in _chunks_between(path, *span) if span else _chunks(path, encoding):
        data = unfinished + chunk
        # A final CR may be half of a CRLF, so it waits for the next block.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if len(data) - end > BLOCK_BYTES:
            raise InputError(f"a line is longer than {BLOCK_BYTES >> 20} MiB, so this is not a tensor's text")
        text = data[:end]
        unfinished = data[end:]
        if b"\r" in text:
            text = text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        yield TextBlock(text, line)
        line += count_of(b"\n", text)
    yield TextBlock(unfinished.rstrip(b"\r"), line)


def count_of(character: bytes, text: bytes) -> int:
    """Count a character, several times sooner than `bytes.count` does."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(character))) if character in text else 0


def line_start(path: PathLike, offset: int, line_ends: int = 1) -> int:
    """Return the offset of the line that follows so many `line_ends`, in a file that is not compressed.

    They are counted from the byte before `offset`, so by default this finds the first line that begins at or after
    a positive `offset`. If the file has too few line ends, return its size.
    """
    if not line_ends:
        return offset
    start = max(offset - 1, 0)
    with open(path, "rb", buffering=0) as file:
        while True:
            data = os.pread(file.fileno(), _SEARCH_BYTES + 1, start)  # the extra byte shows whether LF follows a CR
            if len(data) <= 1:
                return os.fstat(file.fileno()).st_size
            ends = [found.end() for found in _LINE_END.finditer(data) if found.start() < _SEARCH_BYTES]
            if len(ends) >= line_ends:
                return start + ends[line_ends - 1]
            line_ends -= len(ends)
            start += _SEARCH_BYTES
            if data[_SEARCH_BYTES - 1 :] == b"\r\n":  # this LF has been counted with its CR
                start += 1


def line_number_at(path: PathLike, start: int) -> int:
    """Return the number of the line that begins at the byte `start` of a file that is not compressed."""
    *_, line = (block.first_line for block in blocks(path, (0, start)))
    byte_before = b"".join(_chunks_between(path, max(start - 1, 0), start))
    return line + 1 if byte_before == b"\r" else line  # `blocks` does not count a final CR


def _chunks(path: PathLike, encoding: str | None) -> Iterator[bytes]:
    return chunks(path, min(HEAD_BYTES, BLOCK_BYTES), BLOCK_BYTES, encoding)


def _chunks_between(path: PathLike, start: int, stop: int) -> Iterator[bytes]:
    with open(path, "rb", buffering=0) as file:
        for offset in range(start, stop, BLOCK_BYTES):
            yield os.pread(file.fileno(), min(BLOCK_BYTES, stop - offset), offset)
