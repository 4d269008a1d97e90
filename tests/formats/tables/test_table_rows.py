"""Which lines of a table are its rows: comments, tables without a header, totals, and rows without a value."""

import os
from pathlib import Path

import naive
import numpy as np
import pandas as pd
import pytest
from helpers import SHMBRIDGE, in_process, mpiexec, served

import shmbridge as sb


def read(text, modes=None, value=None, **options):
    """`/` separates lines."""
    Path("t.csv").write_text(text.replace(" / ", "\n") + "\n")
    return sb.read("t.csv", modes=modes, value=value, **options)


def entries(x):
    cells = (" ".join(x.labels.text(*each) for each in enumerate(cell)) for cell in x.coords.T)
    return dict(zip(cells, x.values, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        "order,shop,qty / #1001,x,1, / #1002,y,2, / A1003,y,3,",
        "order,shop,qty, / #1001,x,1 / #1002,y,2 / A1003,y,3",
        "order,shop,qty / #1001,x,1 / # late, unpaid / #1002,y,2 / #note / A1003,y,3 / # the end,,",
        "order shop qty / #1001 x 1 / # the end / #1002 y 2 / A1003 y 3",
    ],
)
def test_a_row_may_begin_with_a_hash(text):
    assert entries(read(text, "order,shop", "qty")) == {"#1001 x": 1, "#1002 y": 2, "A1003 y": 3}
    assert read(text, "order,shop").values.sum() == 3


def test_lines_in_doubt_between_comment_and_row(caplog):
    with pytest.raises(sb.InputError, match="line 2: expected 3 fields"):
        read("order,shop,qty / #1001,x / A1003,y,3", "order,shop", "qty")
    assert read("order,shop / # 1001,x / A1003,y", "order,shop").nnz == 2 and "begin with # as rows" in caplog.text


def test_a_row_is_never_taken_for_the_header():
    x = read("10 20 0 / 11 21 0 / 2 3 1 / 12 22 0", "1,2,3")
    assert entries(x) == {"10 20 0": 1, "11 21 0": 1, "2 3 1": 1, "12 22 0": 1}
    assert x.labels.names == ("column 1", "column 2", "column 3")
    assert entries(read("1 2 3 / 4 5 6", [2, 1], 3)) == {"2 1": 3, "5 4": 6}
    assert entries(read("3,1,2 / 4,5,6", "1,2", "3")) == {"3 1": 2, "4 5": 6}
    assert entries(read("ann,tea / bob,tea / ann,tea", "2,1")) == {"tea ann": 2, "tea bob": 1}


@pytest.mark.parametrize(
    "text",
    [
        *("ann,1,2.5 / bob,2,1 / ann,1,1".replace(",", gap) for gap in [",", ", ", ";", "\t", "|", " ", "   "]),
        "ann;1;2,5 / bob;2;1,0 / ann;1;1,0",
        '\ufeff"ann","1","2.5" /  / "bob","2","1", / "ann","1","1"',
        "Ratings / # made in 2013 / ann,1,2.5 / bob,2,1 / ann,1,1",
        "who,what,rating / ann,1,2.5 / bob,2,1 / ann,1,1",
        "Ratings in May / ann 1 2.5 / bob 2 1 / ann 1 1",
    ],
)
def test_columns_by_number(text):
    assert entries(read(text, "1,2", "3")) == {"ann 1": 3.5, "bob 2": 1}


@pytest.mark.parametrize(
    ("text", "modes", "value", "expected"),
    [
        ("New York,a b,2 / Los Angeles,c d,1", "1", "3", {"New York": 2, "Los Angeles": 1}),
        ("1 2 3,5 / 4 5 6,5", "1", "3", {"1": 3.5, "4": 6.5}),
        ("Toy Story,Animation|Comedy,4 / Up,Animation|Kids,5", "1", "3", {"Toy Story": 4, "Up": 5}),
        ("1,5;2,5 / 3,5;4,5", "1", "2", {"1,5": 2.5, "3,5": 4.5}),
        ("a,1,hello / b,2, / c,3, / d,,", "1", "2", {"a": 1, "b": 2, "c": 3}),
        ("a,1 / b, / c, / d,", "1", "2", {"a": 1}),
        ("C536,x / 536,y / 537,x", "1", None, {"C536": 1, "536": 1, "537": 1}),
        ("# edges / 0\t1 / 0\t2", "1,2", None, {"0 1": 1, "0 2": 1}),
        ("Year:,2020 / Month:,5 / city,v / Bern,3", "city", "v", {"Bern": 3}),
        ("Report,Sales,2020-01-01 / city,item,v / Bern,x,3", "city", "v", {"Bern": 3}),
        ("0,1,2 / 7,8,9", "0,1", "2", {"7 8": 9}),
        (",0,1,2 / 0,7,8,9", "1", "2", {"8": 9}),
        ("1,2,3 / a,b,9", "1,2", "3", {"a b": 9}),
        ("2019,2020 / 7,8", "2019", "2020", {"7": 8}),
        ("id,2019 / a,8", "id", "2019", {"a": 8}),
    ],
)
def test_numbers_as_names_and_marks_within_fields(text, modes, value, expected):
    assert entries(read(text, modes, value)) == expected


@pytest.mark.parametrize(
    ("text", "modes", "message"),
    [
        ("0,1,2 / 7,8,9", "1,2", "may be the columns' names, or a row"),
        ("1 0 5 / 7 8 9", "0,1", "expected columns from 1 to 3"),
        ("1 2 / 7 8 / 10 20", "10,20", "expected columns from 1 to 2"),
        ("a,b,1 / c,d / e,f,2", "1,2", "line 2: expected 3 fields"),
        ("Bern,x,3 / city,item,v / zug,x,1", "city,item", "line 1 looks like a row, but the header is below it"),
    ],
)
def test_tables_whose_header_is_in_doubt(text, modes, message):
    with pytest.raises(sb.InputError, match=message):
        read(text, modes)


@pytest.mark.parametrize(
    "text",
    [
        "196\t242\t3\t881250949 / 186\t302\t4\t891717742",
        "196 242 3 881250949000 / 186 302 4 891717742000",
        "user,item,rating,time / 196,242,3.0,881250949 / 186,302,4.0,891717742",
        "196,242,3.5,881250949 / 186,302,3.5,891717742",
    ],
)
def test_ratings_with_times_are_not_read_as_a_tensor(text):
    with pytest.raises(sb.InputError, match="`modes='1,2'` `value=3`"):
        read(text)
    assert read(text, "1,2", "3").values.sum() == 7


def test_values_that_only_look_like_times():
    x = read("1 1 881250949 / 2 2 891717742", index_base=1)
    sb.write(x, "x.tns")
    assert sb.read("x.tns").values.tolist() == [881250949, 891717742]
    assert read("1 1 881250949.5 / 2 2 891717742").nnz == read("1 1 881250949 / 2 2 5").nnz == 2


SALES = "city,item,v / Bern,x,3 / Bern,y,2 / Zug,x,1"


@pytest.mark.parametrize(
    "totals",
    [
        "Total,Total,6",
        "TOTAL:,,6",
        "Grand Total,all,6.01",
        "Gesamt,Gesamt,6",
        "Totals,-,6",
        "(all),(all),6",
        "All cities,All items,6",
        "Bern,Total,5 / Zug,Total,1",
        "Bern,All,5 / Zug,All,1 / All,x,4 / All,y,2 / All,All,6",
        "Bern Total,,5 / Zug Total,,1 / Grand Total,,6",
    ],
)
@pytest.mark.parametrize(
    ("modes", "expected"),
    [
        ("city,item", {"Bern x": 3, "Bern y": 2, "Zug x": 1}),
        ("city", {"Bern": 5, "Zug": 1}),
        ("item", {"x": 4, "y": 2}),
    ],
)
def test_totals_do_not_count_twice(totals, modes, expected, caplog):
    assert entries(read(f"{SALES} / {totals}", modes, "v")) == expected and "left out" in caplog.text


def test_totals_in_frames_and_where_rows_are_counted_or_averaged():
    frame = pd.DataFrame({"city": ["Bern", "Bern", "Zug"], "item": list("xyx"), "v": [3, 2, 1]})
    pivot = frame.pivot_table("v", "city", "item", "sum", margins=True).stack().rename("v").reset_index()
    assert sb.from_table(pivot, ["city", "item"], "v").values.sum() == 6
    assert read(f"{SALES} / Total,Total,6", "city,item").values.sum() == 3
    assert read(f"{SALES} / Total,Total,2", "city,item", "v").values.sum() == 6


def test_a_label_that_is_only_named_like_a_total(caplog):
    assert read(f"{SALES} / All,x,3 / Total Recall,y,9", "city,item", "v").values.sum() == 18 and not caplog.records
    assert entries(read("brand,v / BP,3 / Shell,2 / Total,4", "brand", "v"))["Total"] == 4
    assert "kept the rows with 'Total' in the column 'brand'" in caplog.text


@pytest.mark.parametrize(
    ("text", "modes", "total", "message"),
    [
        ("day,product,v / 1,Bread,1 / 1,Colgate Total,1 / 2,Milk,2 / 2,Tea,1", "day", 5, ""),
        ("user,movie,v / ann,Alien,4 / ann,Total Recall,4 / bob,Alien,3 / bob,Up,1", "user,movie", 12, ""),
        ("day,brand,v / 1,BP,2 / 1,Total,4 / 2,BP,3 / 2,Total,6", "day,brand", 15, "kept the rows"),
        ("day,sex,v / 1,F,3 / 1,M,2 / 1,Total,9", "day", 14, "kept the rows with 'Total' in the column 'sex'"),
        ("day,sex,v / 1,F,3 / 1,M,NA / 1,Total,6 / 2,F,1 / 2,M,2 / 2,Total,3", "day", 6, "left out 2 row(s)"),
        (
            "city,item,v / Bern,x,3 / ,y,2 / Zug,x,1 / Bern,All,3 / ,All,2 / Zug,All,1 / All,All,6",
            "city,item",
            4,
            "3 row(s)",
        ),
        ("item,v / Colgate Total,5 / Crest,2 / Aim,1 / Total,8", "item", 8, "such as 'Total' in the column 'item'"),
    ],
)
def test_totals_among_labels_that_sound_alike(text, modes, total, message, caplog):
    assert read(text, modes, "v", aggregate="sum").values.sum() == total
    assert message in caplog.text if message else not caplog.text


def test_a_column_that_is_not_used_need_not_be_utf_8():
    Path("t.csv").write_bytes("k,note,v\na,café total,1\nb,Total,5\n".encode("latin-1"))
    assert sb.read("t.csv", modes="k", value="v").values.sum() == 6


def gappy():
    """Rank 1, with one cell unknown, one that has a row with a value as well, and none unlisted."""
    rows = [f"{day},{shop},{day * size}" for day in range(1, 6) for size, shop in enumerate("abc", 1)]
    rows[7] = "3,b,NA"
    return read(" / ".join(["day,shop,v", *rows, "3,b,", "1,a,NA"]), "day,shop", "v")


def fills_the_gap(model):
    return model.predict(day=3, shop="b") == pytest.approx(6, rel=1e-3)


@pytest.mark.parametrize(
    "fit", [{}, {"loss": "poisson"}, {"missing": "unlisted"}, {"missing": sb.Box([(0, 1), (0, 1)])}]
)
def test_a_cell_without_a_value_is_missing(fit, caplog):
    x = gappy()
    assert x.missing_cells.tolist() == [[2], [1]] and "1 cell(s) have only rows without a value" in caplog.text
    model = sb.decompose(x, 1, **fit)
    assert fills_the_gap(model) and (2, 1) not in [
        c.cell for c in sb.worst_cells(model, x, 99, missing=fit.get("missing"))
    ]


def test_none_takes_such_cells_as_zeros_and_an_empty_mask_does_not():
    x = gappy()
    model = sb.decompose(x, 1, missing="none")
    assert model.fit == pytest.approx(naive.fit(x, model)) and sb.worst_cells(model, x)[0].cell == (2, 1)
    assert fills_the_gap(sb.decompose(x, 1, missing=np.zeros(x.shape, bool)))
    with pytest.raises(sb.InputError, match="`missing='none'`"):
        sb.decompose(x, 1, device="gpu")


@pytest.mark.parametrize("name", ["x.npz", "x.tns.gz", "x.txt", "x.bin"])
def test_such_cells_survive_conversion(name):
    x = gappy()
    in_process("convert", "t.csv", name, "--modes", "day,shop", "--value", "v")
    assert fills_the_gap(sb.decompose(sb.read(name), 1)) and "missing  " in in_process("info", name)
    sb.write(sb.SparseTensor(x.coords, x.values, labels=x.labels), name)
    assert not sb.read(name).missing_cells.size and not os.path.exists(f"{name}.missing")


def test_such_cells_cross_the_bridge_and_go_with_their_tensor(processes):
    x = gappy()
    with served(processes, 2) as fit:
        assert fills_the_gap(fit(x, {"parts": 2}, rank=1))
        assert fit(sb.SparseTensor(x.coords, x.values), {}).fit < 0.9
        assert fit(x, {}, missing="none").fit < 0.9
    table = "t.csv", "--modes", "day,shop", "--value", "v", "--rank", 1
    processes.run(*SHMBRIDGE, "run", *table, "-o", "run.npz")
    Path("hole.csv").write_text("day,shop\n1,a\n")
    processes.start(*mpiexec(2), *SHMBRIDGE, "publish", *table, "--meta", "x.meta", "--once")
    processes.run(*SHMBRIDGE, "consume", "x.meta", "--missing", "hole.csv", "-o", "consumed.npz")
    assert fills_the_gap(sb.load_model("run.npz")) and fills_the_gap(sb.load_model("consumed.npz"))
    processes[-2].finish(0)
