from pathlib import Path

import naive
import numpy as np
import pytest

import shmbridge as sb
from shmbridge.formats.missing.setting import CarriedMissing, as_missing

LABELS = sb.Labels((4, 3), {"day": ["2013-01-01", "2013-01-02", "2013-01-04", "2013-01-05"], "who": ["a", "b", "c"]}, 1)


def marked(text):
    Path("m.txt").write_text(text)
    return np.argwhere(~naive.observed_cells(LABELS.shape, as_missing("m.txt", LABELS))).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "day,who\n2013-01-04,b\n2013-01-05,b\n",
        "\ufeffUnknown\r\nWho;Day\r\n\r\nb;2013-01-03 .. 2013-12-31\r\n",
        "who day\nb 2013-01-04..\n",
        "day,who,why\n2013/01/04,b,power cut\n2013/01/05,b\n",
        'day,who\n"Jan 3, 2013..Dec 31, 2013",b\n',
        "day,who\n1/4/2013..1/31/2013,b\n",
        "3 2\n4 2\n",
        "# a tensor's entries\n3.0e+00,2.0e+00,1\n4,2,nan\n",
        "i j\n3..4 2\n",
        "sptensor indices-start-at-zero\n2\n4 3\n2\n2 1 1\n3 1 1\n",
    ],
)
def test_ways_to_mark_the_same_cells(text):
    assert marked(text) == [[2, 1], [3, 1]]


def test_a_star_or_an_absent_column_is_the_whole_mode():
    assert marked("who\nc\n") == marked("day,who\n*,c\n") == marked("* 3\n") == [[day, 2] for day in range(4)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("day,who\n2013-01-01,z\n", "line 2: who has no single label 'z'"),
        ("day,who\n2013-01-01,\n", "line 2: who has no single label ''"),
        *((f"day\n2013-01-01..{end}\n", "no single label") for end in (".2013-01-04", "20130104", "Jan 4")),
        ('"","i","j"\n"1",3,2\n', "row numbers"),
        ("0,1\n3,2\n", "may be column names"),
        ("day,whom\n2013-01-01,a\n", "no mode is called 'whom'"),
        ("day,why\n2013-01-01,power cut\n", "passed over only if every mode has one"),
        ("day,who\n1/4/2013,a\n", "do not show which number is the day"),
        ("day,who\n", "lists no cells"),
        ("1 1\n0 1\n", "line 2: day has no single label '0'; its labels run from '1' to '4'"),
        ("1 1\n1\n", "line 2: expected 2 indices"),
    ],
)
def test_bad_files_are_refused(text, message):
    with pytest.raises(sb.InputError, match=message):
        marked(text)


def test_the_start_of_a_date_names_all_within_it():
    assert marked("day\n2013-01\n") == marked("day\n2012..2013-01\n") == marked("day\n*\n")


def test_labels_that_look_like_indices_or_comments():
    labels = sb.Labels((2, 3), {"tag": ["#ai", "x"], "item": [2, 4, 6]}, 1)
    Path("m.txt").write_text("tag,item\n# a note\n#ai,4\n")
    assert as_missing("m.txt", labels).cells.tolist() == [[0], [1]]
    Path("m.txt").write_text("tag,item\n#ai..x,4\n")
    assert as_missing("m.txt", labels).boxes.tolist() == [[[0, 2], [1, 2]]]
    Path("m.txt").write_text("tag,item\nx,2\n#aj,4\n")
    with pytest.raises(sb.InputError, match="no single label '#aj'"):
        as_missing("m.txt", labels)
    Path("m.txt").write_text("tag_id,item_id\n1,2\n")
    with pytest.raises(sb.InputError, match="labels of item are numbers too"):
        as_missing("m.txt", labels)


def test_a_tensor_file_may_hold_nan_only_where_it_is_marked():
    Path("x.tns").write_text("1 1 2\n2 2 nan\n")
    Path("m.txt").write_text("2 2\n")
    x = sb.read("x.tns", missing="m.txt")
    assert (x.shape, x.values.tolist()) == ((2, 2), [2])
    with pytest.raises(sb.InputError, match="must be finite"):
        sb.read("x.tns", missing=sb.Missing([[0], [1]]))


def missing_in_a_later_round(carried, countries):
    cells = carried.at(sb.Labels((len(countries),), {"country": countries}))
    return [countries[index] for index in cells.cells[0]] if cells else []


def test_a_later_round_does_not_take_another_label_for_one_that_has_gone():
    Path("m.csv").write_text("country\nGuinea\n")
    carried = CarriedMissing("m.csv", sb.Labels((2,), {"country": ["Guinea", "Mali"]}))
    assert missing_in_a_later_round(carried, ["Guinea Bissau", "Mali"]) == []
    assert missing_in_a_later_round(carried, ["Guinea Bissau", "Guinea"]) == ["Guinea"]


def test_a_first_word_keeps_to_the_label_that_it_found_in_the_first_round():
    Path("m.csv").write_text("country\nSierra\n")
    carried = CarriedMissing("m.csv", sb.Labels((2,), {"country": ["Mali", "Sierra Leone"]}))
    assert missing_in_a_later_round(carried, ["Sierra Nevada", "Sierra Leone"]) == ["Sierra Leone"]
    assert missing_in_a_later_round(carried, ["Sierra Nevada", "Mali"]) == []
