"""The files of a folder of Parquet.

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

MAGIC = b"PAR1"
SUFFIXES = ".parquet", ".parq", ".pq"

# These tables keep the files of rows that were deleted or replaced, and only their logs tell which.
_LOGS = {"Delta": "_delta_log", "Hudi": ".hoodie", "Iceberg": "metadata/*.metadata.json*"}


def holds_parquet(path: str) -> bool:
    return os.path.isdir(path) and any(map(_is_parquet, _files_under(path, {})))


def parquet_files(folder: str) -> list[str]:
    """Return the paths of the table's files, and warn of other files, which may be damaged ones."""
    for above in _tables_around(folder):
        _refuse_logged_table(above)
    found, others = list[str](), list[str]()
    for path in _files_under(folder, {}):
        (found if _is_parquet(path) else others).append(path)
    if others:
        log.warning("passed over %d file(s) that are not Parquet, such as %r", len(others), others[0])
    return found


def _is_parquet(path: str) -> bool:
    return path.endswith(SUFFIXES) or first_bytes(path).startswith(MAGIC)


def _files_under(folder: str, seen: dict[tuple[int, int], str]) -> Iterator[str]:
    """Yield the files that are not hidden, through links too. `seen` has the folders so far, by device and inode."""
    status = os.stat(folder)
    if (first := seen.setdefault((status.st_dev, status.st_ino), folder)) != folder:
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


def _tables_around(folder: str) -> Iterator[str]:
    """Yield the folders of which this may be a partition. Iceberg keeps its partitions in one called data."""
    above, name = os.path.split(os.path.abspath(folder))
    if "=" in name or name == "data":
        yield above
        yield from _tables_around(above)


def _refuse_logged_table(folder: str) -> None:
    for kind, pattern in _LOGS.items():
        if glob(pattern, root_dir=folder):
            raise InputError(
                f"{folder} holds a table in the {kind} format, whose files may have deleted rows too; "
                "load it with that format's library, and pass it to sb.from_table or save it as plain Parquet"
            )
