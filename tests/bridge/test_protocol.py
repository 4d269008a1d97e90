"""docs/protocol.md is the contract: the code must match it, and a peer written from it alone must work."""

import ctypes
import fcntl
import os
import struct
from contextlib import contextmanager
from pathlib import Path

import naive
import numpy as np
import pytest
from helpers import PROTOCOL, documented_fields, two_box_tensor

import shmbridge as sb
from shmbridge.bridge import layout
from shmbridge.bridge.metadata import parse_metadata

TYPES = {"char": "c_char", "u8": "c_uint8", "u32": "c_uint32", "i32": "c_int32", "u64": "c_uint64", "i64": "c_int64"}


@pytest.mark.parametrize(
    "name", ["Header", "ControlRecord", "PartHeader", "ModelHeader", "ArrayEntry", "QueueHeader", "StepEntry"]
)
def test_every_documented_offset_is_the_codes(name):
    record, documented = getattr(layout, name), []
    for offset, element, count, field in documented_fields(name):
        kind = getattr(ctypes, TYPES[element])
        documented.append((field, int(offset), kind * int(count) if count else kind))
    assert documented == [(f, getattr(record, f).offset, kind) for f, kind in record._fields_ if f != "header"]


def test_the_documented_metadata_is_what_we_write():
    text = PROTOCOL.split("```yaml\n")[1].split("```")[0].encode()
    assert parse_metadata(text).text() == text


@contextmanager
def strangers_producer(x):
    """One unsorted, 1-based, nnz x modes part, made with nothing of shmbridge's."""
    run, files = os.urandom(16).hex(), []

    def create(member, kind, size, fields):
        files.append(Path(f"/dev/shm/shmbridge-{run}-0-{member}"))
        data = bytearray(size)
        for offset, form, *values in [(0, "8sIIQ32sI", b"SHMBRIDG", 1, kind, size, run.encode(), 0), *fields]:
            struct.pack_into("=" + form, data, offset, *values)
        files[-1].write_bytes(data)

    control = [(64, "IIQQQ", 2, 0, 1, 0, 1), (120, "IIq", 1, 3, 1), (144, "3q", *x.shape), (1424, "7s", b"rank: 3")]
    create("control", 1, 3472, control)
    values_at = 704 + -(-24 * x.nnz // 64) * 64
    part = [(64, "6Iq3Q", 2, 0, 4, 6, 3, 0, 1, x.nnz, 704, values_at), (152, "3q", 1, 1, 1)]
    part += [(408, "3q", *(n + 1 for n in x.shape)), (704, f"{3 * x.nnz}Q", *(x.coords.T[::-1] + 1).ravel())]
    create("part-1-0", 2, values_at + 8 * x.nnz, [*part, (values_at, f"{x.nnz}d", *x.values[::-1])])
    Path("x.meta").write_text(
        f'shmbridge: 1\nrun: "{run}"\nwriters: 1\nhosts: [h]\ngeneration: 1\nshape: {list(x.shape)}\nbase: 1\n'
        f"parts:\n- {{host: h, segment: {files[1].name}, box: {[[1, n + 1] for n in x.shape]}, nnz: {x.nnz}}}\n"
    )
    with files[0].open("r+b", buffering=0) as file:
        for byte, kind in (1, fcntl.F_RDLCK), (0, fcntl.F_WRLCK):
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, 0, byte, 1, 0))
        yield files[0]
    for path in Path("/dev/shm").glob(f"shmbridge-{run}-*"):
        path.unlink()


def test_a_producer_written_from_the_page_gets_its_model():
    x = two_box_tensor()
    with strangers_producer(x) as control:
        with sb.attach("x.meta") as attached:
            attached.reply(sb.decompose(attached))
        state, _, _, ticket = struct.unpack_from("=IIQQ", control.read_bytes(), 64)
        result = control.with_name(control.name.replace("control", f"result-{ticket}")).read_bytes()
    arrays = {}
    for entry in range(struct.unpack_from("=I", result, 68)[0]):
        name, kind, dimensions, *shape, offset = struct.unpack_from("=24sII3QQ", result, 72 + 64 * entry)
        if kind == 6:
            arrays[name.rstrip(b"\0").decode()] = np.ndarray(shape[:dimensions], float, result, offset)
    assert state == 4
    assert naive.fit(x, sb.Model.from_arrays(arrays)) == pytest.approx(sb.decompose(x, 3).fit, abs=1e-9)
