"""Write and parse the text of the metadata file, which says what a run holds and where its parts are."""

import re
from dataclasses import dataclass, field
from typing import Any, TypeVar

from shmbridge.bridge import plain_yaml
from shmbridge.bridge.layout import VERSION
from shmbridge.bridge.names import RUN_PATTERN, WriterId
from shmbridge.errors import InputError
from shmbridge.tensor import Box, Shape
from shmbridge.tensor.boxes.box import MAX_INDEX, MAX_PARTS, checked_part_count, checked_shape
from shmbridge.tensor.boxes.tiling import check_boxes

MAX_METADATA_BYTES = 16 << 20  # the protocol's limit, which bounds the time and memory of parsing
# The text begins with exactly these two lines. The groups are the protocol's version and the run.
FIRST_LINES = re.compile(rf'shmbridge: (\d{{1,9}})\nrun: "({RUN_PATTERN})"\n'.encode())

T = TypeVar("T")


@dataclass(frozen=True)
class PartEntry:
    """A PartEntry is the metadata's line for one part: its segment's name, its box and its number of entries."""

    segment: str
    box: Box
    nnz: int

    @property
    def writer(self) -> int:
        return WriterId.of(self.segment).writer

    @property
    def number(self) -> int:
        """Return the part's number among those of its writer, with which the segment's name ends."""
        return int(self.segment.rpartition("-")[2])


@dataclass(frozen=True)
class Metadata:
    """Metadata is all that a consumer needs to find a run's parts, and to know the tensor that they make up."""

    run: str
    hosts: tuple[str, ...]  # the host of each writer
    generation: int  # of the parts that are listed
    shape: Shape
    base: int  # the first index of every mode
    parts: tuple[PartEntry, ...]
    fit: dict[str, Any] = field(default_factory=dict)  # repeats the request, for people to read

    def text(self) -> bytes:
        """Return the YAML of the metadata file."""
        hosts = [plain_yaml.dump_item(host) for host in self.hosts]
        lines = [
            f"shmbridge: {VERSION}",
            f'run: "{self.run}"',
            f"writers: {len(hosts)}",
            f"hosts: [{', '.join(hosts)}]",
            f"generation: {self.generation}",
            f"shape: {list(self.shape)}",
            f"base: {self.base}",
            "parts:",
        ]
        for part in self.parts:
            box = [list(bounds) for bounds in part.box]
            lines.append(f"- {{host: {hosts[part.writer]}, segment: {part.segment}, box: {box}, nnz: {part.nnz}}}")
        lines.append(f"fit: {plain_yaml.dump(self.fit)}\n")
        text = "\n".join(lines).encode()
        _check_size(text)
        return text


def parse_metadata(text: bytes) -> Metadata:
    """Parse and check the text of a metadata file. Nothing in the text is trusted."""
    _check_size(text)
    first_lines = FIRST_LINES.match(text)
    if not first_lines:
        raise InputError("this is not shmbridge metadata: expected the lines `shmbridge: VERSION` and `run: ID` first")
    version = int(first_lines[1])
    run = first_lines[2].decode()
    if version != VERSION:
        raise InputError(f"expected format version {VERSION}, found {version}; use the same shmbridge on both sides")
    checked_part_count(max(text.count(b"segment:"), 1))  # Refuse too many parts before the parse, which is slow.
    content = plain_yaml.load_mapping(text)

    hosts = tuple(map(str, _field(content, "hosts", list)))
    if not 1 <= len(hosts) == _field(content, "writers", int) <= MAX_PARTS:
        raise InputError(f"expected 1 to {MAX_PARTS:,} writers with a host each, found {len(hosts)} hosts")
    generation = _field(content, "generation", int)
    base = _field(content, "base", int)
    if abs(base) >= MAX_INDEX or not 0 <= generation < 2**64:
        raise InputError(f"base {base} or generation {generation} is out of range")
    shape = checked_shape(_field(content, "shape", list))
    parts = _parse_parts(_field(content, "parts", list), run, len(hosts), generation)
    check_boxes([part.box for part in parts], shape, base)
    fit = {} if content.get("fit") is None else _field(content, "fit", dict)
    return Metadata(run, hosts, generation, shape, base, parts, fit)


def _parse_parts(entries: list[Any], run: str, writers: int, generation: int) -> tuple[PartEntry, ...]:
    """Check and return the list of parts.

    Each name must be that of the same writer's next part, or of a later writer's first part. So metadata cannot point
    a consumer at any other segment.
    """
    parts = []
    writer = 0
    number = 0
    for entry in entries:
        name = _field(entry, "segment", str)
        while writer < writers and name != WriterId(run, writer).part(generation, number):
            writer += 1
            number = 0
        if writer == writers:
            raise InputError(f"expected this run's own parts, in order of writer and number, found {name!r:.120}")
        number += 1
        part = PartEntry(name, Box(_field(entry, "box", list)), _field(entry, "nnz", int))
        if not 0 <= part.nnz <= abs(part.box.cells):
            raise InputError(f"box {part.box} cannot hold {part.nnz} distinct nonzeros")
        parts.append(part)
    return tuple(parts)


def _field(mapping: Any, key: str, kind: type[T]) -> T:
    """Return ``mapping[key]``, which must be of exactly the type `kind`, so that a bool does not pass for an int."""
    value = mapping.get(key) if isinstance(mapping, dict) else None
    if type(value) is not kind:
        raise InputError(f"expected `{key}` to be of type {kind.__name__}, found {value!r:.80}")
    return value


def _check_size(text: bytes) -> None:
    if len(text) > MAX_METADATA_BYTES:
        raise InputError(f"the metadata is larger than the limit of {MAX_METADATA_BYTES >> 20} MiB")
