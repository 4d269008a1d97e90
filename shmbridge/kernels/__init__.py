"""Arrays in, arrays out. No MPI and no shared memory."""

import hashlib
from pathlib import Path


def source_digest() -> str | None:
    """Of all the kernels' sources, as they are on disk now. None if they are being replaced."""
    try:
        sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    except OSError:
        return None
    return hashlib.sha256(b"".join(sources)).hexdigest()


DIGEST_AT_IMPORT = source_digest() or "unknown"  # before any of them is imported
