"""Keep a stream's state in /dev/shm, so that another consumer can go on with it if this one dies."""

import os
import struct
from collections.abc import Callable

from shmbridge.bridge import segment
from shmbridge.bridge.names import WriterId

_FRAME_LENGTH = struct.Struct("=Q")  # stands before each frame, and counts its bytes
# The changes may outgrow the snapshot by this many bytes, so that a small state is not rewritten at every step.
_SLACK_BYTES = 1 << 20


class Journal:
    """A Journal is a file of frames: a snapshot of a stream's state, and then the changes that each step made.

    It has no lock of its own, since only the consumer that holds the claim uses it.
    """

    def __init__(self, writer_id: WriterId) -> None:
        self._name = writer_id.journal
        self._draft_name = f"{writer_id.journal}.tmp"
        self._bytes_left = 0  # for changes, until a new snapshot is due
        self._fd: int | None = None  # None until this consumer has written a snapshot

    def read(self) -> bytes:
        """Return the contents of all frames, joined. Leave out a last frame that was cut short."""
        try:
            with open(segment.open_fd(self._name), "rb") as file:
                data = file.read()
        except segment.MissingSegmentError:
            return b""
        frames = []
        position = 0
        while position + _FRAME_LENGTH.size <= len(data):
            (length,) = _FRAME_LENGTH.unpack_from(data, position)
            start = position + _FRAME_LENGTH.size
            position = start + length
            if position <= len(data):
                frames.append(data[start:position])
        return b"".join(frames)

    def has_room(self, size: int) -> bool:
        """Tell whether `size` bytes of changes may be appended. If not, the caller must `replace` the journal."""
        return self._fd is not None and size <= self._bytes_left

    def append(self, changes: bytes) -> None:
        """Add `changes` as one frame."""
        assert self._fd is not None
        with segment.growing_by(len(changes)), open(self._fd, "ab", closefd=False) as file:
            file.writelines([_FRAME_LENGTH.pack(len(changes)), changes])
        self._bytes_left -= len(changes)

    def replace(self, snapshot: bytes, has_producer_closed: Callable[[], bool]) -> None:
        """Atomically replace the journal with one that holds only `snapshot`.

        If the producer has closed by then, nobody else is left to remove the new journal, so it is removed here.
        """
        self.close()
        segment.unlink(self._draft_name)
        self._fd = segment.create_fd(self._draft_name)
        try:
            self.append(snapshot)
            os.replace(segment.SHM_DIR / self._draft_name, segment.SHM_DIR / self._name)
        except FileNotFoundError:
            pass  # The producer closed meanwhile, and removed the draft.
        finally:
            is_orphaned = has_producer_closed()
            segment.unlink(self._draft_name)
            if is_orphaned:
                segment.unlink(self._name)
        self._bytes_left = len(snapshot) + _SLACK_BYTES

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = None
