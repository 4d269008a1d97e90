"""A stream's state in /dev/shm, which outlives its consumer: a snapshot, and after it each step's changes."""

import os
import struct
from collections.abc import Callable

from shmbridge.bridge import segment
from shmbridge.bridge.names import Home

_LENGTH = struct.Struct("=Q")  # before each frame
SLACK = 1 << 20  # bytes of changes, beyond the snapshot's size, before the next snapshot


class Journal:
    """Only the holder of the claim uses it."""

    def __init__(self, home: Home) -> None:
        self._name, self._draft, self._room = home.journal, f"{home.journal}.tmp", 0
        self._fd: int | None = None

    def read(self) -> bytes:
        """Its frames, joined, without a last one that was cut short."""
        try:
            with open(segment.open_fd(self._name), "rb") as file:
                data = file.read()
        except segment.MissingSegmentError:
            return b""
        frames, start = [], _LENGTH.size
        while start <= len(data) and (stop := start + _LENGTH.unpack_from(data, start - _LENGTH.size)[0]) <= len(data):
            frames.append(data[start:stop])
            start = stop + _LENGTH.size
        return b"".join(frames)

    def has_room(self, size: int) -> bool:
        return self._fd is not None and size <= self._room

    def append(self, changes: bytes) -> None:
        assert self._fd is not None
        with segment.growing_by(len(changes)), open(self._fd, "ab", closefd=False) as file:
            file.writelines([_LENGTH.pack(len(changes)), changes])
        self._room -= len(changes)

    def replace(self, snapshot: bytes, is_owned: Callable[[], bool]) -> None:
        """If the producer has gone, nobody else is left to remove it."""
        self.close()
        segment.unlink(self._draft)
        self._fd = segment.create_fd(self._draft)
        try:
            self.append(snapshot)
            os.replace(segment.SHM_DIR / self._draft, segment.SHM_DIR / self._name)
        except FileNotFoundError:
            pass  # it closed meanwhile
        finally:
            for name in [self._draft] if is_owned() else [self._draft, self._name]:
                segment.unlink(name)
        self._room = len(snapshot) + SLACK

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = None
