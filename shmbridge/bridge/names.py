"""Name the segments, in the form ``shmbridge-RUN-WRITER-MEMBER``.

Since a name holds its run and its writer, it tells whose control segment carries the leases that protect the segment.
"""

import re
import secrets
from typing import NamedTuple

RUN_PATTERN = "[0-9a-f]{32}"  # matches what `new_run_id` returns
SEGMENT_NAME = re.compile(rf"shmbridge-({RUN_PATTERN})-(0|[1-9][0-9]{{0,8}})-[a-z0-9.-]{{1,80}}")


def new_run_id() -> str:
    return secrets.token_hex(16)


class WriterId(NamedTuple):
    """A WriterId identifies one writer of one run, and gives the names of that writer's segments.

    "Names" in docs/protocol.md says what each segment holds.
    """

    run: str
    writer: int

    @classmethod
    def of(cls, name: str) -> "WriterId":
        """Return the run and the writer that a segment's name holds."""
        _, run, writer, _ = name.split("-", 3)
        return cls(run, int(writer))

    def name(self, member: str) -> str:
        """Return the full name of this writer's segment whose name ends in `member`."""
        return f"shmbridge-{self.run}-{self.writer}-{member}"

    @property
    def control(self) -> str:
        return self.name("control")

    def part(self, generation: int, number: int) -> str:
        return self.name(f"part-{generation}-{number}")

    def labels(self, generation: int) -> str:
        return self.name(f"labels-{generation}")

    def missing(self, round_number: int) -> str:
        return self.name(f"missing-{round_number}")

    def guess(self, round_number: int) -> str:
        return self.name(f"guess-{round_number}")

    def result(self, ticket: int) -> str:
        return self.name(f"result-{ticket}")

    @property
    def steps(self) -> str:
        return self.name("steps")

    def latest(self, serial: int) -> str:
        """Return the name of the segment for the stream's model with this serial number."""
        return self.name(f"latest-{serial}")

    @property
    def journal(self) -> str:
        return self.name("journal")
