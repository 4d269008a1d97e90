"""Segment names. Each begins with its run and writer, so one control segment guards it."""

import re
import secrets
from typing import NamedTuple

RUN_PATTERN = "[0-9a-f]{32}"
SEGMENT_NAME = re.compile(rf"shmbridge-({RUN_PATTERN})-(0|[1-9][0-9]{{0,8}})-[a-z0-9.-]{{1,80}}")


def new_run_id() -> str:
    return secrets.token_hex(16)


class Home(NamedTuple):
    """One producer process of one run, and the names under it."""

    run: str
    writer: int

    @classmethod
    def of(cls, name: str) -> "Home":
        _, run, writer, _ = name.split("-", 3)
        return cls(run, int(writer))

    def name(self, member: str) -> str:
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
        return self.name(f"latest-{serial}")

    @property
    def journal(self) -> str:
        return self.name("journal")
