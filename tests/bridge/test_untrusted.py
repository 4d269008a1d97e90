"""Whatever is in a metadata file or a header, the answer is a tensor or an InputError."""

import os
import re
from contextlib import suppress
from ctypes import sizeof
from pathlib import Path

import numpy as np
import pytest
from helpers import TWO_BOXES, random_model, two_box_tensor
from hypothesis import example, given, settings
from hypothesis import strategies as st

import shmbridge as sb
from shmbridge.bridge import segment
from shmbridge.bridge.layout import ControlRecord, PartHeader
from shmbridge.bridge.metadata import Metadata, PartEntry, parse_metadata
from shmbridge.bridge.names import WriterId
from shmbridge.bridge.parts import wrap_part
from shmbridge.bridge.tables import unwrap_model, write_model
from shmbridge.tensor.boxes.partition import grid_boxes

HOME = WriterId("0123456789abcdef" * 2, 0)
ENTRIES = tuple(PartEntry(HOME.part(1, k), sb.Box(box), 5) for k, box in enumerate(TWO_BOXES))
TEXT = Metadata(HOME.run, ("node",), 1, (8, 6, 7), 0, ENTRIES, {"rank": 3}).text()
WORDS = st.sampled_from([0, 1, 2, 3, 7, 17, 33, 64, 2**31, 2**32 - 1]).map(lambda n: n.to_bytes(4, "little"))


@given(
    st.lists(st.text(min_size=1, max_size=20) | st.sampled_from(["no", "007", "a: b"]), min_size=1, max_size=3),
    st.lists(st.integers(1, 2**62), min_size=1, max_size=5).map(tuple),
    st.integers(-(2**61), 2**61),
)
def test_metadata_survives_its_text(hosts, shape, base):
    boxes = grid_boxes(np.empty((len(shape), 0), int), shape, len(hosts), "uniform")
    parts = tuple(PartEntry(WriterId(HOME.run, w).part(7, 0), box.shifted(base), 0) for w, box in enumerate(boxes))
    metadata = Metadata(HOME.run, tuple(hosts), 7, shape, base, parts, {"tol": 1e-8, "loss": "huber:1"})
    assert parse_metadata(metadata.text()) == metadata


@settings(max_examples=1000)
@given(
    st.integers(0, len(TEXT)),
    st.integers(0, 12),
    st.binary(max_size=4)
    | st.sampled_from([b"9" * 30, b"-1", b"[]", b"{}", b"~", b"1.5", b"true", b"2001-13-01", b"\n", b"[[1]]", b"<<"]),
)
@example(0, 0, b"")
def test_fuzzed_metadata(start, length, insert):
    with suppress(sb.InputError):
        metadata = parse_metadata(TEXT[:start] + insert + TEXT[start + length :])
        assert all(part.segment.startswith(f"shmbridge-{metadata.run}-") for part in metadata.parts)
        assert all(0 <= part.nnz <= part.box.cells for part in metadata.parts)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"shmbridge: 1", b"shmbridge: 2", "expected format version 1, found 2"),
        (b"shmbridge: 1", b"hello", "not shmbridge metadata"),
        (HOME.part(1, 1).encode(), b"../../etc/passwd", "this run's own parts"),
        (HOME.part(1, 1).encode(), WriterId("f" * 32, 0).part(1, 1).encode(), "this run's own parts"),
        (b"[[4, 8], [3, 6], [3, 7]]", b"[[3, 8], [2, 6], [2, 7]]", "boxes 0 and 1 overlap"),
        (b"[4, 8]", b"[4, 9]", "not inside"),
        (b"{rank: 3}", b"!!python/object/apply:os.getpid []", "tags are not allowed"),
        (b"{rank: 3}", b"[&a [1], *a]", "aliases"),
        (b"{rank: 3}", b"[" * 100_000, "nest"),
        (b"[8, 6, 7]", b"[" + b"2," * 33 + b"]", "1 to 32 modes"),
        (b"parts:\n", b"parts:\n" + b"- {segment: a}\n" * 70_000, "1 to 65,536 parts"),
        (b"fit:", b" " * (16 << 20), "limit of 16 MiB"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_bad_metadata_is_refused(old, new, message):
    with pytest.raises(sb.InputError, match=message):
        parse_metadata(TEXT.replace(old, new))


@pytest.fixture(scope="module")
def valid_segments():
    with sb.publish(two_box_tensor()) as shared:
        write_model(shared.writer_id.result(1), random_model((3, 4), 2))
        return [
            (name, segment.attach(name).copy()) for name in (shared.writer_id.part(1, 0), shared.writer_id.result(1))
        ]


@settings(max_examples=1000)
@given(st.booleans(), st.lists(st.tuples(st.integers(0, 110), WORDS), max_size=3), st.none() | st.integers(0, 900))
def test_fuzzed_headers(valid_segments, is_model, changes, cut):
    name, memory = valid_segments[is_model]
    memory = memory.copy()
    for word, value in changes:
        memory[4 * word : 4 * word + 4] = list(value)
    with suppress(sb.InputError):
        if is_model:
            assert np.isfinite(unwrap_model(memory[:cut], name).weights).all()
        else:
            part = wrap_part(memory[:cut], name)
            assert part.coords.shape == (len(part.box), part.nnz)
            assert part.coords.nbytes + part.values.nbytes <= memory[:cut].size - sizeof(PartHeader)


def overwrite(path, offset, value):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(value.to_bytes(4, "little"))


@pytest.mark.parametrize(
    ("member", "damage", "message"),
    [
        ("part-1-1", os.unlink, "part-1-1 is missing"),
        ("part-1-1", lambda path: os.truncate(path, 800), r"expected a size in bytes of \d+, found 800"),
        ("part-1-1", lambda path: os.truncate(path, 0), "expected at least 696 bytes, found 0"),
        ("part-1-1", lambda path: overwrite(path, 0, 7), "expected the magic number"),
        ("part-1-1", lambda path: overwrite(path, 8, 2), "expected format version 1, found 2"),
        ("part-1-1", lambda path: overwrite(path, PartHeader.nnz.offset, 3), "expected a nonzero count of"),
        ("part-1-1", lambda path: overwrite(path, PartHeader.stops.offset, 7), "expected box"),
        ("part-1-1", lambda path: overwrite(path, PartHeader.storage.offset, 7), "a storage from 1 to 6"),
        ("part-1-1", lambda path: overwrite(path, PartHeader.storage.offset, 3), "a value for each cell"),
        ("control", lambda path: overwrite(path, ControlRecord.shape.offset, 9), "expected shape"),
        ("control", lambda path: overwrite(path, ControlRecord.state.offset, 9), "expected a state"),
        ("control", lambda path: overwrite(path, ControlRecord.request.offset, 0x5B), "request is not valid"),
        ("control", os.unlink, r"were removed \(systemd"),
    ],
)
def test_damaged_segments_are_refused(member, damage, message):
    with sb.publish(two_box_tensor(), boxes=TWO_BOXES) as shared:
        damage(segment.SHM_DIR / shared.writer_id.name(member))
        with pytest.raises(sb.InputError, match=message):
            sb.attach(shared.meta)


def test_metadata_cut_short_anywhere_never_gives_part_of_the_tensor():
    x = two_box_tensor()
    with sb.publish(x, boxes=TWO_BOXES, meta="x.meta"):
        text = Path("x.meta").read_bytes()
        for length in range(text.index(b"\nfit:")):
            Path("cut.meta").write_bytes(text[:length])
            with pytest.raises(sb.InputError):
                sb.attach("cut.meta", timeout=0)


def test_another_users_segment_is_refused(as_root):
    with sb.publish(two_box_tensor()) as shared:
        path = segment.SHM_DIR / shared.writer_id.part(1, 0)
        os.chown(path, 12345, -1)
        with pytest.raises(sb.InputError, match="belongs to user 12345"):
            sb.attach(shared.meta)
        os.chown(path, 0, -1)


@pytest.mark.parametrize(
    ("coords", "values", "sorted_by", "message"),
    [
        ([[1, 5], [1, 1]], [1, 1], None, "inside the box [1, 5) x [1, 5), found (5, 1)"),
        ([[1, 0], [1, 1]], [1, 1], None, "found (0, 1)"),
        ([[2, 1, 2], [3, 1, 3]], [1, 1, 1], None, "found (2, 3) twice"),
        ([[1, 2, 2], [1, 3, 3]], [1, 1, 1], (0, 1), "found (2, 3) twice"),
        ([[1, 2], [3, 1]], [1, 1], (1, 0), "sorted by modes (1, 0), as its header says, found (2, 1) after (1, 3)"),
        ([[1, 2], [1, 1]], [1, np.nan], None, "finite, found nan at (2, 1)"),
    ],
)
def test_a_foreign_parts_contents_are_checked(coords, values, sorted_by, message):
    with sb.allocate((4, 4), [[(1, 5), (1, 5)]], [len(values)], base=1, sorted_by=sorted_by) as shared:
        shared.parts[0].coords[:], shared.parts[0].values[:] = coords, values
        shared.ask(rank=3)
        with pytest.raises(sb.InputError, match=re.escape(message)), sb.attach(shared.meta) as x:
            sb.decompose(x)
        with pytest.raises(sb.InputError, match=re.escape(message)):
            shared.wait()
