import os
from pathlib import Path

import numpy as np
import pytest
from helpers import shared_file

import shmbridge as sb


def read(text, **options):
    Path("x.txt").write_text(text)
    return sb.read("x.txt", **options)


@pytest.mark.parametrize("text", ["a\nb c\n", "\ufeffa \r\nb c", "a\n\nb c\n\n", "Who\na\nb c\n"])
def test_map_files_as_people_save_them(text):
    os.mkdir("names")
    Path("names/mode-1-who.map").write_text(text)
    assert read("1 1 1\n2 2 1\n", labels="names").labels.by_name() == {"who": ("a", "b c"), "mode 1": None}


def test_map_files_may_lengthen_a_mode_but_not_fall_short():
    os.mkdir("x.labels")
    Path("x.labels/mode2.map").write_text("a\nb\nc\n")
    assert read("1 1 1\n2 2 1\n").shape == (2, 3)
    with pytest.raises(sb.InputError, match="4 indices, but 3 labels"):
        read("1 4 1\n")


def test_real_map_files():
    labels = sb.read(shared_file("data/flights-3d.tns.gz")).labels
    assert labels.names == ("date", "carrier", "dest") and labels.index(1, "UA") == 11


def test_missing_cells_go_beside_a_file_and_leave_with_it():
    sb.write(sb.SparseTensor([[0], [0]], [1.0], (2, 3), missing_cells=[[0, 1], [2, 1]]), "x.tns")
    assert Path("x.tns.missing").read_text() == "# shmbridge: the missing cells, counted from 1\n1 3\n2 2\n"
    assert sb.read("x.tns").missing_cells.tolist() == [[0, 1], [2, 1]]
    sb.write(np.ones((2, 3)), "x.tns")
    assert os.listdir() == ["x.tns"]


def test_a_users_own_file_of_that_name_is_neither_read_nor_removed():
    Path("x.tns.missing").write_text("1 1\n")
    sb.write(np.ones((2, 3)), "x.tns")
    assert not sb.read("x.tns").missing_cells.size and Path("x.tns.missing").exists()
