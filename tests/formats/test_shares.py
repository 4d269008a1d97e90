"""Several procs read a file between them."""

import json
import os
import pickle
import zlib
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest
from helpers import SHMBRIDGE, mpiexec, program, random_tensor

import shmbridge as sb
from shmbridge.formats.arrays.members import Member, PieceChecksum
from shmbridge.formats.text import blocks

TABLE = {"modes": ["day", "shop", "size"], "value": "sold"}


def write_files():
    x, random = random_tensor((900, 800, 700), 400_000), np.random.default_rng(0)
    for name in "x.tns", "x.bin", "x.npz":
        sb.write(x, name)
    arrays = {"coords": np.asfortranarray(x.coords), "values": x.values, "shape": x.shape}
    np.savez("fortran.npz", **arrays)
    np.savez_compressed("packed.npz", **arrays)
    Path("damaged.npz").write_bytes((data := Path("x.npz").read_bytes())[:3_000_000] + b"\1\2" + data[3_000_002:])
    Path("damaged-header.npz").write_bytes(data.replace(b"'shape': (3, ", b"'shape': [3, "))
    lines = [f"{n % 7 + 1} {n + 1} 1.5" for n in range(3000)]
    for name, end in ("lf", "\n"), ("crlf", "\r\n"), ("cr", "\r"):
        Path(f"{name}.tns").write_bytes(end.join(["\ufeff# made by hand", "", "i j value", *lines]).encode())
        Path(f"bad-{name}.tns").write_bytes(end.join([*lines[:2500], "1 x 1", *lines[2500:]]).encode())
    Path("one.tns").write_text("sptensor indices-start-at-one\n2\n4 5\n1\n2 3 7\n")
    rows = 200_000
    table = {
        "day": np.sort(random.integers(50, size=rows)).astype("datetime64[D]").astype("datetime64[ms]"),
        "shop": pa.array(random.integers(400, size=rows), mask=random.random(rows) < 0.01),
        "size": pa.DictionaryArray.from_arrays(random.integers(3, size=rows), ["S", "M", "L"], ordered=True),
        "sold": pa.array(random.random(rows), mask=random.random(rows) < 0.05),
    }
    parquet.write_table(table := pa.table(table), "x.parquet", row_group_size=20_000)
    parquet.write_table(table[:50], "one-group.parquet")
    rare = {"day": np.float16([1, 2, 1]), "shop": pa.array(["b", None, "a"], pa.string_view()), "size": [True] * 3}
    parquet.write_table(pa.table(rare | {"sold": [1.0, 2, 3]}), "rare-types.parquet", row_group_size=1)
    totals = {"day": ["1", "2", "Total"], "shop": ["a"] * 3, "size": ["S"] * 3, "sold": [1.0, 2, 3]}
    parquet.write_table(pa.table(totals), "totals.parquet", row_group_size=1)
    Path("x.csv").write_text("day,shop,size,sold\n1,a,S,2\n2,b,S,\n2,a,M,4\n")
    parquet.write_table(table, "means.parquet", row_group_size=20_000)
    days = ["2024-01-30"] * 2 + [f"1/{day}/2024" for day in range(1, 31)]
    dated = {"day": days, "shop": ["a", "b"] * 16, "sold": 50 + random.random(32)}
    parquet.write_table(pa.table(dated), "dated.parquet", row_group_size=2)
    rates = {"day": [1, 2, 1, 3], "shop": list("abab"), "sold": [1.0, 2, 3, None], "w": [2, 3, 2, 0]}
    for name in "weighted-sums.parquet", "weighted-means.parquet":
        parquet.write_table(pa.table(rates), name, row_group_size=1)
    pd.DataFrame(rates).to_csv("weighted.csv", index=False)
    Path("weighted.tns").write_text("1 1 5\n2 2 6\n3 3 7\n")
    Path("weights.tns").write_text("1 2 4\n3 3 2\n")
    files = {name: TABLE if name.endswith(("parquet", "csv")) else {} for name in os.listdir()}
    files["means.parquet"] = TABLE | {"aggregate": "mean"}
    files["dated.parquet"] = {"modes": ["day:day", "shop"], "value": "sold"}
    by_weight = {"modes": ["day", "shop"], "value": "sold", "cell_weights": "w"}
    files["weighted.csv"] = by_weight
    files["weighted-sums.parquet"] = by_weight
    files["weighted-means.parquet"] = by_weight | {"aggregate": "mean"}
    files["weighted.tns"] = {"cell_weights": "weights.tns"}
    return files


def test_the_shares_add_up_to_the_file_and_little_is_read_twice(processes):
    files = write_files()
    processes.run(*mpiexec(3), *program("reading_shares", json.dumps(files)))
    for name, results in pickle.loads(Path("shares.pickle").read_bytes()).items():
        shares, sizes = zip(*results, strict=True)
        if name.startswith(("bad", "damaged")):
            cause = "line 2501" if name.startswith("bad") else "header" if "header" in name else "Bad CRC-32"
            assert all(cause in share.removeprefix(name) for share in shares), shares
            continue
        whole = sb.read(name, **files[name])
        entries = np.hstack([share.coords for share in shares]), np.hstack([share.values for share in shares])
        summed = sb.SparseTensor(*entries, whole.shape)
        assert np.array_equal(summed.coords, whole.coords) and summed.values == pytest.approx(whole.values), name
        assert summed.nnz == sum(share.nnz for share in shares), name
        assert all(share.unlisted == whole.unlisted for share in shares), name
        assert all(share.labels == whole.labels for share in shares), name
        assert np.array_equal(np.hstack([share.missing_cells for share in shares]), whole.missing_cells), name
        if name.startswith("weighted"):
            weights = sb.SparseTensor(entries[0], np.hstack([share.cell_weights for share in shares]), whole.shape)
            assert np.array_equal(weights.values, whole.cell_weights), name
        if name in ("x.tns", "x.bin", "x.npz", "fortran.npz", "x.parquet"):
            assert sum(sizes) < 1.5 * os.path.getsize(name) and max(sizes) < 2 * np.mean(sizes), name


@pytest.mark.parametrize("look", [1, 2, 3, 4096])
def test_lines_are_found_wherever_a_look_ends(monkeypatch, look):
    monkeypatch.setattr(blocks, "_SEARCH_BYTES", look)
    Path("x").write_bytes(data := b"ab\r\n\r\nc\rd\n\ne\r\nfg")
    starts = np.cumsum([0, *map(len, data.splitlines(keepends=True))]).tolist()
    for place in range(1, len(data)):
        assert blocks.line_start("x", place) == min(start for start in starts if start >= place)
    for number, start in enumerate(starts[:-1]):
        assert (blocks.line_start("x", 0, number), blocks.line_number_at("x", start)) == (start, number + 1)


def test_the_checksums_of_pieces_give_that_of_the_whole():
    data, edges = np.random.default_rng(0).bytes(5000), [0, 1, 1, 777, 5000]
    pieces = [PieceChecksum(a, b - a, zlib.crc32(data[a:b])) for a, b in pairwise(edges)]
    assert Member(None, b"head", None).crc_of(pieces[::-1]) == zlib.crc32(b"head" + data)


def test_rows_of_one_cell_on_several_procs_add_up_without_a_warning(processes):
    parquet.write_table(pa.table({"a": [1, 2, 1, 2], "b": [1, 1, 1, 1]}), "x.parquet", row_group_size=2)
    command = "publish", "x.parquet", "--modes", "a,b", "--meta", "x.meta", "--once"
    producer = processes.start(*mpiexec(2), *SHMBRIDGE, *command)
    with sb.attach("x.meta") as x:
        assert (x[0, 0], x[1, 0]) == (2, 2)
        x.reply(sb.decompose(x, 1))
    assert "duplicates" not in producer.finish(0).stderr
