"""The metadata text: what a run holds, and where."""

import re
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shmbridge.bridge import plain_yaml
from shmbridge.bridge.layout import VERSION
from shmbridge.bridge.names import RUN_PATTERN, Home
from shmbridge.errors import InputError
from shmbridge.tensor import Box, Shape
from shmbridge.tensor.boxes.box import MAX_INDEX, MAX_PARTS, checked_part_count, checked_shape
from shmbridge.tensor.boxes.tiling import check_boxes

MAX_METADATA_BYTES = 16 << 20
FIRST_LINES = re.compile(rf'shmbridge: (\d{{1,9}})\nrun: "({RUN_PATTERN})"\n'.encode())

T = TypeVar("T")


@dataclass(frozen=True)
class PartEntry:
    segment: str
    box: Box
    nnz: int

    @property
    def writer(self) -> int:
        return Home.of(self.segment).writer

    @property
    def number(self) -> int:
        return int(self.segment.rpartition("-")[2])


@dataclass(frozen=True)
class Metadata:
    run: str
    hosts: tuple[str, ...]  # by writer; writer 0's state decides
    generation: int
    shape: Shape
    base: int
    parts: tuple[PartEntry, ...]
    fit: dict[str, Any] = field(default_factory=dict)

    def text(self) -> bytes:
        hosts = [plain_yaml.dump([host])[1:-1] for host in self.hosts]
        lines = [
            f"shmbridge: {VERSION}",
            f'run: "{self.run}"',
            f"writers: {len(hosts)}",
            f"hosts: [{', '.join(hosts)}]",
            f"generation: {self.generation}",
            f"shape: {list(self.shape)}",
            f"base: {self.base}",
            "parts:",
            *(
                f"- {{host: {hosts[p.writer]}, segment: {p.segment}, box: {[list(r) for r in p.box]}, nnz: {p.nnz}}}"
                for p in self.parts
            ),
            f"fit: {plain_yaml.dump(self.fit)}\n",
        ]
        return _within_limit("\n".join(lines).encode())


def parse_metadata(text: bytes) -> Metadata:
    first_lines = FIRST_LINES.match(_within_limit(text))
    if not first_lines:
        raise InputError("this is not shmbridge metadata: expected the lines `shmbridge: VERSION` and `run: ID` first")
    if (version := int(first_lines[1])) != VERSION:
        raise InputError(f"expected format version {VERSION}, found {version}; use the same shmbridge on both sides")
    checked_part_count(max(text.count(b"segment:"), 1))  # before the slow parse
    content, run = plain_yaml.load_mapping(text), first_lines[2].decode()

    hosts = tuple(map(str, _get(content, "hosts", list)))
    if not 1 <= len(hosts) == _get(content, "writers", int) <= MAX_PARTS:
        raise InputError(f"expected 1 to {MAX_PARTS:,} writers with a host each, found {len(hosts)} hosts")
    generation, base = _get(content, "generation", int), _get(content, "base", int)
    if abs(base) >= MAX_INDEX or not 0 <= generation < 2**64:
        raise InputError(f"base {base} or generation {generation} is out of range")
    shape = checked_shape(_get(content, "shape", list))
    parts = _parts(_get(content, "parts", list), run, len(hosts), generation)
    check_boxes([part.box for part in parts], shape, base)
    fit = {} if content.get("fit") is None else _get(content, "fit", dict)
    return Metadata(run, hosts, generation, shape, base, parts, fit)


def _parts(entries: list[Any], run: str, writers: int, generation: int) -> tuple[PartEntry, ...]:
    """Names are compared with the only ones allowed, so metadata cannot point at anything else."""
    parts, writer, number = [], 0, 0
    for entry in entries:
        name = _get(entry, "segment", str)
        while writer < writers and name != Home(run, writer).part(generation, number):
            writer, number = writer + 1, 0
        if writer == writers:
            raise InputError(f"expected this run's own parts, in order of writer and number, found {name!r:.120}")
        number += 1
        part = PartEntry(name, Box(_get(entry, "box", list)), _get(entry, "nnz", int))
        if not 0 <= part.nnz <= abs(part.box.cells):
            raise InputError(f"box {part.box} cannot hold {part.nnz} distinct nonzeros")
        parts.append(part)
    return tuple(parts)


def _get(mapping: Any, key: str, kind: type[T]) -> T:
    value = mapping.get(key) if isinstance(mapping, dict) else None
    if type(value) is not kind:
        raise InputError(f"expected `{key}` to be of type {kind.__name__}, found {value!r:.80}")
    return value


def _within_limit(text: bytes) -> bytes:
    if len(text) > MAX_METADATA_BYTES:
        raise InputError(f"the metadata is larger than the limit of {MAX_METADATA_BYTES >> 20} MiB")
    return text
