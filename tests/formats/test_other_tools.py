import csv
import json

import pytest
import pyttb
from helpers import SHARED, in_process, shared_file

import shmbridge as sb

LISTING = SHARED / "formats" / "EXPECTED.tsv"
EXPECTED = list(csv.DictReader(LISTING.read_text().splitlines(), delimiter="\t")) if LISTING.exists() else []


@pytest.mark.parametrize("row", EXPECTED, ids=lambda row: row["file"])
def test_other_tools_files(row):
    path = shared_file(f"formats/{row['file']}")
    if row["kind"] == "refused":
        with pytest.raises(sb.InputError):
            sb.read(path)
        return
    info = json.loads(in_process("info", path, "--json"))
    base = "-" if info["index_base"] is None else str(info["index_base"])
    found = info["kind"], "x".join(map(str, info["shape"])), base, str(info["nnz"])
    assert found == (row["kind"], row["shape"], row["base"], row["nnz"])
    assert (info["sum"], info["norm"]) == pytest.approx((float(row["sum"]), float(row["norm"])), rel=1e-9)


@pytest.mark.parametrize(
    ("name", "shape", "first"),
    [
        ("genten/E_ktensor.txt", (2, 3, 3), 0.021),
        ("pyttb/ktensor.tns", (4, 5, 3), None),
        ("sparten/ktensor.tns", (5, 4, 3), None),
        ("sparten/Solution.txt", (10, 10, 10), None),
    ],
)
def test_other_tools_models(name, shape, first):
    model = sb.load_model(path := shared_file(f"formats/{name}"))
    assert model.shape == shape
    if "Solution" in name:
        assert model.total() == pytest.approx(1e6)  # the sum of the tensor that it was fitted to
    else:
        assert model.predict((0, 0, 0)) == pytest.approx(first or pyttb.import_data(str(path)).full()[0, 0, 0])
