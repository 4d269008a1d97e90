from pathlib import Path

import pytest
from helpers import is_same_tensor

import shmbridge as sb

SPTENSOR = "sptensor\n3\n2 3 4\n2\n1 1 2 1.5\n2 3 1 -2\n"


def read(text, **options):
    Path("x.txt").write_text(text)
    return sb.read("x.txt", **options)


@pytest.mark.parametrize(
    "text",
    [
        SPTENSOR,
        "\ufeff" + SPTENSOR.replace("\n", " \r\n\r\n"),
        "My data\n// a comment\n" + SPTENSOR.upper().replace("1.5\n", "1.5\n// another\n"),
        SPTENSOR.replace(" ", ";").replace(".", ",").replace("r\n3\n", "r;;;\n3;;;\n"),
        "sptensor indices-start-at-zero\n3\n2 3 4\n2\n0 0 1 1.5\n1 2 0 -2\n",
        "3\n2\t3\t4\n1\t1\t2\t1.5\n2\t3\t1\t-2",
        "%%MatrixMarket tensor coordinate real general\n% note\n%\n2 3 4 2\n1 1 2 1.5\n2 3 1 -2\n",
        "# shape:\t2  3 4\n1 1 2 1.5\n2 3 1 -2\n",
    ],
)
def test_headers_as_people_save_them(text):
    assert is_same_tensor(read(text), sb.SparseTensor([[0, 1], [0, 2], [1, 0]], [1.5, -2], (2, 3, 4)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("tensor\n2\n2 3\n1\n2\n3\n4\n5\n6\n", [[1, 3, 5], [2, 4, 6]]),
        ("tensor\r\n2\r\n2,3\r\n1,2,3\r\n\r\n4,5,6 # end", [[1, 3, 5], [2, 4, 6]]),
        ("%%MatrixMarket matrix array real general\n2 3\n1\n2\n3\n4\n5\n6\n", [[1, 3, 5], [2, 4, 6]]),
        ("matrix\n2\n2;3\n1,5;2;3\n4;5;6\n", [[1.5, 2, 3], [4, 5, 6]]),
    ],
)
def test_dense_text(text, expected):
    assert read(text).array.tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SPTENSOR.replace("\n2\n", "\n3\n"), "declares 3 entries, but holds 2"),
        (SPTENSOR.replace("\n2\n", "\n1\n"), "declares 1 entries, but holds 2"),
        (SPTENSOR.replace("2 3 1 -", "2 4 1 -"), "line 6: expected a whole index from 0 to 3"),
        (SPTENSOR.replace("1 1 2", "0 1 2"), "neither base fits"),
        (SPTENSOR.replace("2 3 4", "5 5 5"), "could count from 0.*`index_base`"),
        (SPTENSOR.replace("3\n2 3 4", "2\n2 3"), "line 5: expected 2 indices, as declared"),
        ("sptensor\n3\n2 3 4\n", "ends before the number of entries"),
        ("%%MatrixMarket matrix coordinate complex general\n2 2 1\n2 1 1 1\n", "'matrix coordinate complex"),
        ("tensor\n2\n2 2\n1\n2\n3\n", "has 4 values, but the file holds 3"),
        ("tensor\n2\n2 2\n1\n2\nx\n4\n", "line 6: expected a finite number, found 'x'"),
        ("tensor\n2\n2 2\n1\n2 nan\n4\n", "line 5: expected a finite number"),
        ("ktensor\n1\n2\n1\n1\nmatrix\n2\n2 1\n1\n2\n", "holds a model, not a tensor"),
        ("ktensor\n1\n2\n1\n1\nmatrix\n2\n2 1\n1\n", "matrix 1 is not a whole"),
    ],
)
def test_bad_and_ambiguous_files_are_refused(text, message):
    with pytest.raises(sb.InputError, match=message):
        read(text)


def test_the_base_is_reported_and_can_be_set(caplog):
    caplog.set_level("INFO")
    assert read(SPTENSOR).labels.base == 1 and "count from 1, since one equals its mode's length" in caplog.text
    for base in 0, 1:
        assert read(SPTENSOR.replace("2 3 4", "5 5 5"), index_base=base).coords[0].tolist() == [1 - base, 2 - base]
