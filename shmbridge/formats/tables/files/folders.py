"""Find the Parquet files under a folder.

Arrow's own search is of no use here. It counts the rows behind a loop of links some 40 times, and passes over broken
links and partitions such as ``_shop=north`` in silence.
"""

import logging
import os
from collections.abc import Iterator
from glob import glob

from shmbridge.errors import InputError
from shmbridge.formats.opening import first_bytes

log = logging.getLogger(__name__)

PARQUET_MAGIC = b"PAR1"
PARQUET_SUFFIXES = ".parquet", ".parq", ".pq"

# Tables in these formats keep the files of rows that were deleted or replaced, and only their logs tell which.
# Each format is recognised by a pattern for the path of its log.
_TRANSACTION_LOGS = {"Delta": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json*"}


def holds_parquet(path: str) -> bool:
    """Tell whether `path` is a folder with a Parquet file somewhere under it."""
    return os.path.isdir(path) and any(map(_is_parquet, _files_under(path, {})))


def parquet_files(folder: str) -> list[str]:
    """Return the paths of the table's files, and warn of other files, which may be damaged ones."""
    for above in _enclosing_tables(folder):
        _refuse_logged_table(above)
    found = []
    others = []
    for path in _files_under(folder, {}):
        if _is_parquet(path):
            found.append(path)
        else:
            others.append(path)
    if others:
        log.warning("passed over %d file(s) that are not Parquet, such as %r", len(others), others[0])
    return found


def _is_parquet(path: str) -> bool:
    return path.endswith(PARQUET_SUFFIXES) or first_bytes(path).startswith(PARQUET_MAGIC)


def _files_under(folder: str, seen: dict[tuple[int, int], str]) -> Iterator[str]:
    """Yield the files that are not hidden, through links too. `seen` has the folders so far, by device and inode."""
    status = os.stat(folder)
    first = seen.setdefault((status.st_dev, status.st_ino), folder)
    if first != folder:
        raise InputError(f"{folder} and {first} are one folder, whose rows would count twice; remove the link")
    _refuse_logged_table(folder)
    for name in sorted(os.listdir(folder)):
        path = os.path.join(folder, name)
        if name.startswith(".") or (name.startswith("_") and "=" not in name):  # a writer's notes or unfinished work
            continue
        if os.path.isdir(path):
            yield from _files_under(path, seen)
        elif os.path.exists(path):
            yield path
        else:
            raise InputError(f"{path} is a broken link")


def _enclosing_tables(folder: str) -> Iterator[str]:
    """Yield the folders above `folder` of which it may be a partition. Iceberg keeps its partitions under "data"."""
    above, name = os.path.split(os.path.abspath(folder))
    if "=" in name or name == "data":
        yield above
        yield from _enclosing_tables(above)


def _refuse_logged_table(folder: str) -> None:
    """Refuse a folder that has a transaction log, since its files alone are not the table."""
    for kind, pattern in _TRANSACTION_LOGS.items():
        if glob(pattern, root_dir=folder):
            raise InputError(
                f"{folder} holds a table in the {kind} format, whose files may have deleted rows too; "
                "load it with that format's library, and pass it to sb.from_table or save it as plain Parquet"
            )
