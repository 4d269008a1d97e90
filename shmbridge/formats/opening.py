"""Getting at the bytes of a user's file: through a pipe, a compressor or another encoding."""

import codecs
import lzma
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from shmbridge.errors import InputError
from shmbridge.formats.atomic import PathLike
from shmbridge.formats.libraries import pa

FIRST_BYTES = 20  # enough to tell a format by
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".xz": "xz", ".zip": "zip"}


class Pipe(os.PathLike[str]):
    """It can be read only once, unless it is first `kept` in a temporary file. Messages show its own name."""

    def __init__(self, path: PathLike, held: ExitStack) -> None:
        self._name, self._held = os.fspath(path), held
        self.stream: Any = held.enter_context(open(path, "rb"))  # noqa: SIM115
        self.start, self._path = bytes(self.stream.peek(FIRST_BYTES)[:FIRST_BYTES]), self._name

    def keep(self) -> None:
        if self.stream:
            # It has a name, since HDF5 opens no file that lacks one.
            copy = self._held.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(self.stream, copy)
            copy.flush()
            self.stream = None
            self._path = copy.name

    def __fspath__(self) -> str:
        return self._path

    def __str__(self) -> str:
        return self._name


@contextmanager
def located(path: PathLike) -> Iterator[PathLike]:
    """``-`` is standard input. Whatever is neither a file nor a folder becomes a `Pipe`."""
    if os.fspath(path) == "-":
        path = real if os.path.isfile(real := os.path.realpath("/dev/stdin")) else "/dev/stdin"
    with ExitStack() as held:
        is_plain = os.path.isdir(path) or (os.path.isfile(path) and path != "/dev/stdin")
        yield path if is_plain else Pipe(path, held)


def split_name(path: PathLike) -> tuple[str, str, str | None]:
    """``a/x.TNS.gz`` gives ``a/x``, ``.tns`` and ``gzip``."""
    rest, last = os.path.splitext(str(path) if isinstance(path, Pipe) else os.fspath(path))
    compression = COMPRESSIONS.get(last.lower())
    stem, suffix = os.path.splitext(rest) if compression else (rest, last)
    return stem, suffix.lower(), compression


def first_bytes(path: PathLike) -> bytes:
    if not os.path.isfile(path):
        return path.start if isinstance(path, Pipe) else b""
    with open(path, "rb") as file:
        return file.read(FIRST_BYTES)


def chunks(path: PathLike, first: int, size: int, encoding: str | None = None) -> Iterator[bytes]:
    """Its content: `first` bytes, which is all that some callers want, and then `size` at a time, as UTF-8."""
    if encoding is None:
        return _decompressed(path, first, size)
    return _transcoded(_decompressed(path, first, size), encoding)


def _transcoded(pieces: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    try:
        "".encode(encoding)  # which refuses codecs that are not for text
        yield from (text.encode() for text in codecs.iterdecode(pieces, encoding))
    except LookupError:
        raise InputError(f"`encoding` {encoding!r:.40} is unknown; try cp1252, latin-1 or utf-16") from None
    except UnicodeError as error:
        raise InputError(f"this is not {encoding} text: {getattr(error, 'reason', error)}") from None


def _decompressed(path: PathLike, first: int, size: int) -> Iterator[bytes]:
    compression, pipe = split_name(path)[2], path.stream if isinstance(path, Pipe) else None
    try:
        with nullcontext(pipe) if pipe else open(path, "rb") as file, _stream(file, compression) as stream:
            yield stream.read(first)
            yield from iter(lambda: stream.read(size), b"")
    except (lzma.LZMAError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"it cannot be decompressed as {compression}: {error}") from None


def _stream(file: Any, compression: str | None) -> Any:
    if compression == "zip":
        archive = zipfile.ZipFile(file)
        if len(names := members_of(archive)) != 1:
            raise InputError(f"a zip archive must hold one file, and this has {len(names)}: {', '.join(names):.200}")
        return archive.open(names[0])
    return lzma.open(file) if compression == "xz" else pa.input_stream(file, compression)


def members_of(archive: zipfile.ZipFile) -> list[str]:
    """Without the folders, and what macOS adds."""
    return [name for name in archive.namelist() if not name.endswith(("/", ".DS_Store")) and "__MACOSX/" not in name]
