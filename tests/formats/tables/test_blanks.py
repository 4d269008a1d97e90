"""Spare blanks in a text table are never fields, even where they would bring a short row to the right width."""

from pathlib import Path

import pytest

import shmbridge as sb
from shmbridge.formats.tables.files import delimited
from shmbridge.formats.text import blocks


def read(text, modes="a,b", value="v"):
    Path("t.txt").write_bytes(text.encode())
    return sb.read("t.txt", modes=modes, value=value)


def entries(x):
    cells = (tuple(x.labels.text(mode, index) for mode, index in enumerate(cell)) for cell in x.coords.T)
    return dict(zip(cells, x.values, strict=True))


@pytest.mark.parametrize("row", [" r x", " r 7", "\tr 7", "   r 7", "r 7 ", "r 7\t", "r  7", "r \t7"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", ""])
def test_a_short_row_is_refused(row, line_end):
    with pytest.raises(sb.InputError, match="line 3: expected 3 fields, as on line 1, found 2"):
        read((line_end or "\n").join(["a b v", "p q 1", row]) + line_end)


@pytest.mark.parametrize("row", [" r 7", "r 7 "])
def test_a_short_row_is_refused_wherever_it_stands(row, monkeypatch):
    with pytest.raises(sb.InputError, match="line 2: expected 3 fields"):
        read(f"a b v\n{row}\np q 1\n")
    with pytest.raises(sb.InputError, match="line 4: expected 3 fields"):
        read("p q 1\n" * 3 + f"{row}\n", modes="1,2", value=3)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 32)
    monkeypatch.setattr(delimited, "BATCH_BYTES", 1)
    for rows_above in range(10, 16):
        with pytest.raises(sb.InputError, match=f"line {rows_above + 2}: expected 3 fields"):
            read("a b v\n" + "p q 1\n" * rows_above + f"{row}\n")


def test_a_quote_inside_a_field_does_not_protect_blanks():
    with pytest.raises(sb.InputError, match="line 3: expected 3 fields"):
        read('a b v\n5" q 1\nr  7\n8" q 1\n')
    assert entries(read('a b v\n5" q 1\nr\ts  7\n8" q 2\n')) == {('5"', "q"): 1, ("r", "s"): 7, ('8"', "q"): 2}


@pytest.mark.parametrize("comment", ["", "# a comment forces the slow parser\n"])
def test_padded_rows_and_quoted_fields_are_read(comment):
    x = read(f'a b v\n  p   q  1 \n \t\n{comment} "r  ""x""  y"\ts 2\np s ""\n')
    assert entries(x) == {("p", "q"): 1, ('r  "x"  y', "s"): 2}
    assert x.missing_cells.shape[1] == 1


@pytest.mark.parametrize("blanks", [" ", "  "])
def test_blanks_before_a_quote_do_not_split_its_field(blanks):
    assert entries(read(f'a,b,v\np,{blanks}"q",1\n')) == {("p", "q"): 1}
    with pytest.raises(sb.InputError, match="line 3: expected 3 fields"):
        read(f'a,b,v\np,q,1\nr,{blanks}"s,t"\n')
    with pytest.raises(sb.InputError, match="line 3: expected 4 fields"):
        read(f'a,unused,b,v\np,u,q,1\nr,{blanks}"s,t",2\n')
    with pytest.raises(sb.InputError, match="line 3: expected 4 fields"):
        read(f'unused,a,b,v\nu,p,q,1\n{blanks}"s,t",r,2\n')
