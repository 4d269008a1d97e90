"""The rule of docs/files.md, wherever it applies."""

from pathlib import Path

import pytest

import shmbridge as sb

COLUMNS = [  # and their values between semicolons, and elsewhere
    (["1,25", "1,500"], [1.25, 1.5], [1.25, 1.5]),
    (["1,250.5", "1,500"], [1250.5, 1500], [1250.5, 1500]),
    (["1.250,5", "1.500"], [1250.5, 1500], [1250.5, 1500]),
    (["1.234", "1,234,567"], [1.234, 1234567], [1.234, 1234567]),
    (["500", "1,234E+05"], [500, 123400], [500, 123400]),
    (["500", "1,500"], [500, 1.5], None),
    (["500", "1.500"], None, [500, 1.5]),
]


def table(texts, delimiter):
    Path("t.csv").write_text(f"k{delimiter}v\n" + "".join(f"r{n}{delimiter}{text}\n" for n, text in enumerate(texts)))
    return sb.read("t.csv", modes="k", value="v").values.tolist()


def entries(texts, delimiter):
    Path("x.tns").write_text("".join(f"{n}{delimiter}{text}\n" for n, text in enumerate(texts, 1)))
    return sb.read("x.tns").values.tolist()


def dense(texts, delimiter):
    Path("x.txt").write_text(f"tensor\n1\n{len(texts)}\n{delimiter.join(texts)}\n")
    return sb.read("x.txt").values.tolist()


@pytest.mark.parametrize(("texts", "between_semicolons", "elsewhere"), COLUMNS)
def test_a_tables_values(texts, between_semicolons, elsewhere):
    for delimiter, expected in (";", between_semicolons), ("\t", elsewhere):
        if expected:
            assert table(texts, delimiter) == expected
        else:
            with pytest.raises(sb.InputError, match="line 3: expected no thousands separator"):
                table(texts, delimiter)


@pytest.mark.parametrize(("texts", "_", "values"), COLUMNS)
def test_labels(texts, _, values, caplog):
    labels = sb.from_table({"k": texts}, ["k"]).labels
    if values:
        assert [labels.text(0, labels.span(0, value, value)[0]) for value in values] == texts and not caplog.records
    else:
        assert "may mark decimals or thousands" in caplog.text


@pytest.mark.parametrize("read", [entries, dense])
def test_tensor_formats_have_no_thousands_separators(read):
    assert read(["500", "1,500"], ";") == read(["500", "1.500"], ";") == read(["500", "1.500"], "\t") == [500, 1.5]
    for texts, delimiter in (["500", "1,25"], "\t"), (["500", "1.250,5"], ";"), (["500", "1.250.000"], "\t"):
        with pytest.raises(sb.InputError, match=r"no thousands separator|finite number|file holds 3"):
            read(texts, delimiter)
