"""Arrays in, arrays out. No MPI and no shared memory."""

import hashlib
from collections.abc import Iterator
from pathlib import Path


def source_digest() -> str | None:
    """Of all the kernels' sources, as they are on disk now. None if they are being replaced."""
    try:
        sources = [path.read_bytes() for path in _sources(Path(__file__).parent)]
    except OSError:
        return None
    return hashlib.sha256(b"".join(sources)).hexdigest()


def _sources(folder: Path) -> Iterator[Path]:
    """`rglob` would also list the cache, which grows to thousands of files."""
    for path in sorted(folder.iterdir()):
        if path.suffix == ".py":
            yield path
        elif path.is_dir() and path.name != "__pycache__":
            yield from _sources(path)


DIGEST_AT_IMPORT = source_digest() or "unknown"  # before any of them is imported
