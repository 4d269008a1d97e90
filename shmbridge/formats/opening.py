"""Get at the bytes of a user's file, which may come through a pipe, be compressed, or have another encoding."""

import codecs
import lzma
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from shmbridge.errors import InputError
from shmbridge.formats.arrow import pa
from shmbridge.formats.atomic import PathLike

FIRST_BYTES = 20  # enough to tell a format by; the headers of SPLATT and of MATLAB 4 need just as many
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".xz": "xz", ".zip": "zip"}  # by the file's last suffix


class Pipe(os.PathLike[str]):
    """A Pipe stands for the path of an input that can be read only once, such as a FIFO or standard input.

    A reader that goes through the input once takes it from `stream`. For any other, call `keep` first. In messages, a
    Pipe always shows its original name. Whatever it opens is closed by `cleanup`.
    """

    def __init__(self, path: PathLike, cleanup: ExitStack) -> None:
        self._name = os.fspath(path)
        self._path = self._name  # where the content can be opened
        self._cleanup = cleanup
        self.stream: Any = cleanup.enter_context(open(path, "rb"))  # noqa: SIM115
        self.start = bytes(self.stream.peek(FIRST_BYTES)[:FIRST_BYTES])

    def keep(self) -> None:
        """Copy the input to a temporary file, which this path then opens. `stream` becomes None."""
        if self.stream:
            # The copy has a name, since HDF5 opens no file that lacks one.
            copy = self._cleanup.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(self.stream, copy)
            copy.flush()
            self.stream = None
            self._path = copy.name

    def __fspath__(self) -> str:
        return self._path

    def __str__(self) -> str:
        return self._name


@contextmanager
def readable_path(path: PathLike) -> Iterator[PathLike]:
    """Yield the path that readers should use: `path` itself for a file or a folder, and otherwise a `Pipe`.

    The name ``-`` means standard input. If that is redirected from a file, the file's own path is yielded.
    """
    if os.fspath(path) == "-":
        redirected_from = os.path.realpath("/dev/stdin")
        path = redirected_from if os.path.isfile(redirected_from) else "/dev/stdin"
    with ExitStack() as cleanup:
        is_on_disk = os.path.isdir(path) or (os.path.isfile(path) and path != "/dev/stdin")
        yield path if is_on_disk else Pipe(path, cleanup)


class FileName(NamedTuple):
    """A FileName is a path taken apart. For ``a/x.TNS.gz``, the fields are ``a/x``, ``.tns`` and ``gzip``."""

    stem: str
    suffix: str  # in lower case
    compression: str | None  # a value of COMPRESSIONS


def split_name(path: PathLike) -> FileName:
    """Split a path into its stem, the suffix of its format, and its compression. A Pipe goes by its original name."""
    name = str(path) if isinstance(path, Pipe) else os.fspath(path)
    stem, suffix = os.path.splitext(name)
    compression = COMPRESSIONS.get(suffix.lower())
    if compression:
        stem, suffix = os.path.splitext(stem)
    return FileName(stem, suffix.lower(), compression)


def first_bytes(path: PathLike) -> bytes:
    """Return the FIRST_BYTES with which a file or a Pipe begins. For a folder or an absent file, return no bytes."""
    if not os.path.isfile(path):
        return path.start if isinstance(path, Pipe) else b""
    with open(path, "rb") as file:
        return file.read(FIRST_BYTES)


def chunks(path: PathLike, first: int, size: int, encoding: str | None = None) -> Iterator[bytes]:
    """Yield a file's content in pieces, decompressed, and converted to UTF-8 if it has another `encoding`.

    The first piece comes from `first` bytes, since some callers want no more, and each later one from `size` bytes.
    """
    pieces = _decompressed(path, first, size)
    return pieces if encoding is None else _as_utf8(pieces, encoding)


def _as_utf8(pieces: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    try:
        "".encode(encoding)  # Unlike iterdecode, this refuses codecs that are not for text, such as base64.
        yield from (text.encode() for text in codecs.iterdecode(pieces, encoding))
    except LookupError:
        raise InputError(f"`encoding` {encoding!r:.40} is unknown; try cp1252, latin-1 or utf-16") from None
    except UnicodeError as error:
        raise InputError(f"this is not {encoding} text: {getattr(error, 'reason', error)}") from None


def _decompressed(path: PathLike, first: int, size: int) -> Iterator[bytes]:
    """Yield `first` bytes of a file's decompressed content, and then `size` bytes at a time."""
    compression = split_name(path).compression
    pipe = path.stream if isinstance(path, Pipe) else None
    try:
        with nullcontext(pipe) if pipe else open(path, "rb") as file, _decompressing(file, compression) as stream:
            yield stream.read(first)
            yield from iter(lambda: stream.read(size), b"")
    except (lzma.LZMAError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"it cannot be decompressed as {compression}: {error}") from None


def _decompressing(file: Any, compression: str | None) -> Any:
    """Return a stream of the decompressed content of the open `file`."""
    if compression == "zip":
        archive = zipfile.ZipFile(file)
        names = members_of(archive)
        if len(names) != 1:
            raise InputError(f"a zip archive must hold one file, and this has {len(names)}: {', '.join(names):.200}")
        return archive.open(names[0])
    if compression == "xz":
        return lzma.open(file)
    return pa.input_stream(file, compression)


def members_of(archive: zipfile.ZipFile) -> list[str]:
    """Return the names of the files in a zip archive. Leave out folders, and the hidden files that macOS adds."""
    return [name for name in archive.namelist() if not name.endswith(("/", ".DS_Store")) and "__MACOSX/" not in name]
