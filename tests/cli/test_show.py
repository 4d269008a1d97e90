import csv
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import naive
import numpy as np
import pytest
from helpers import BIN, ROOT, in_process, planted

import shmbridge as sb

HOSTILE = ["=cmd|' /C calc'!A0", "\x1b[2J[bold]x", r"$\frac{a$", "-5", "@SUM(A1)", "日本"]


@pytest.fixture
def saved():
    factors = [np.arange(1.0, 7)[:, None] * [1, -1], [[1, 0], [0, 2], [0, 0]]]
    sb.save_model(sb.Model([1, 1], factors, labels={"=who/$x_$": HOSTILE, "when": [1, 2, 3]}), "m.npz")


def test_components_are_named_by_their_labels(saved):
    first, second = json.loads(in_process("show", "m.npz", "--top", "2", "--json"))["components"]
    assert first["weight"] == pytest.approx(2 * second["weight"])
    assert [entry["label"] for entry in first["modes"]["=who/$x_$"]] == ["日本", "@SUM(A1)"]
    assert first["modes"]["when"] == [{"label": "2", "value": 1}]


def test_labels_stay_text_everywhere(saved):
    shown = in_process("show", "m.npz", "--top", "6", "--csv", "out", "--plot", "m.svg")
    assert "\x1b" not in shown and r"\x1b[2J[bold]x" in shown
    assert sorted(os.listdir("out")) == ["mode-1-%3Dwho%2F%24x_%24.csv", "mode-2-when.csv", "weights.csv"]
    names, *rows = csv.reader(Path("out/mode-1-%3Dwho%2F%24x_%24.csv").read_text("utf-8-sig").splitlines())
    assert names == ["'=who/$x_$", "component 1", "component 2"]
    assert [row[0] for row in rows] == [f"'{text}" if text[0] in "=@" else text for text in HOSTILE]
    assert np.array(rows)[:, 1:].astype(float) == pytest.approx(sb.load_model("m.npz").normalized().factors[0])
    assert r"<!-- $\frac{a$ -->" in Path("m.svg").read_text()  # as math, it would not even parse


def test_an_earlier_models_tables_go_and_the_users_own_files_stay(saved):
    in_process("show", "m.npz", "--csv", "out")
    own = ["mode-2-when copy.csv", "mode-7.csv", "notes.csv"]
    shutil.copy("out/mode-2-when.csv", f"out/{own[0]}")
    for name in own[1:]:
        Path("out", name).write_text("a,b\n")
    sb.save_factors(sb.decompose(np.ones((2, 2, 2)), method="ht"), "out")
    assert set(os.listdir("out")) == {*own, "mode-1.csv", "mode-2.csv", "mode-3.csv"}
    in_process("show", "m.npz", "--csv", "out")
    assert set(os.listdir("out")) == {*own, "mode-1-%3Dwho%2F%24x_%24.csv", "mode-2-when.csv", "weights.csv"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--plot m.doc", "ends in .png"),
        ("--csv m.npz", "cannot make"),
        ("--modes a", "--worst"),
        ("--csv . --worst weights.csv", "is also the input"),
    ],
)
def test_bad_options_are_refused(saved, words, message):
    with pytest.raises(sb.InputError, match=message):
        in_process("show", "m.npz", *words.split())


def test_another_programs_report_may_hold_anything():
    report = {"settings": {"tol": 1}, "history": [1, 0.5], "component_agreement": [1], "sweep": 3}
    sb.save_model(sb.Model([1, 2], [np.eye(2)], report=report), "m.npz")
    assert "component 2: weight 1" in in_process("show", "m.npz", "--plot", "m.png")


def test_components_that_cancel_are_marked():
    columns = np.array([[1, 1, 1], [1, 1.1, -1], [1, 0.9, 0]])
    sb.save_model(sb.Model([10, -10, 1], [columns] * 3), "m.npz")
    headings = [line for line in in_process("show", "m.npz").splitlines() if line.startswith("component")]
    assert ["cancelled" in heading for heading in headings] == [True, True, False]


def test_the_tutorial(processes):
    """Each command is run, and each line of output that the page shows must begin as one that was printed."""
    os.symlink(ROOT / "examples", "examples")
    blocks = re.findall(r"```(\w*)\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.DOTALL)
    printed, scope = "", {}
    for language, text in blocks:
        if language == "python":
            exec(text, scope)
        elif language == "csv":
            Path("unknown.csv").write_text(text)
        elif language == "sh":
            _, *words = shlex.split(text.replace("\\\n", ""))
            printed = processes.run(BIN / "shmbridge", *words).stdout if words[0] == "run" else in_process(*words)
        else:
            starts = {" ".join(line.split())[:11] for line in printed.splitlines()}
            assert {" ".join(line.split())[:11] for line in text.splitlines() if line} <= starts
    assert Path("flights.png").read_bytes().startswith(b"\x89PNG") and Path("factors/mode-2-carrier.csv").exists()
    assert scope["predicted"] == pytest.approx(14_884, rel=0.1)


@pytest.mark.quality
def test_the_example_of_spectra():
    page, scope = (ROOT / "docs" / "spectra.md").read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), scope)
    _, excitations, emissions, _, samples = zip(
        *re.findall(r"\| (\d) \| (\d+) \| (\d+) \| (\w+) \| (\w) \|", page), strict=True
    )
    assert scope["peaks"]["excitation"] == pytest.approx(list(map(int, excitations)), abs=1)
    assert scope["peaks"]["emission"] == pytest.approx(list(map(int, emissions)), abs=1)
    pure = scope["amounts"].loc[list(samples)].to_numpy()
    assert (pure.diagonal() > 0.9 * pure.sum(axis=1)).all() and Path("spectra.png").exists()


def test_a_sweep_and_the_diagnostics_are_shown_and_drawn():
    random = np.random.default_rng(0)
    data = naive.full(planted((len(HOSTILE), 15, 12), 2)) + random.normal(size=(6, 15, 12)) / 20
    data[1] += random.normal(size=(15, 12)) / 5
    sb.write(sb.DenseTensor(data, labels={"who": HOSTILE, "a": None, "b": None}), "x.npz")
    model = sb.decompose(sb.read("x.npz"), [1, 2, 3], starts=1, output="m.npz")
    shown = in_process("show", "m.npz", "--plot", "m.svg")
    assert "2, the highest whose components are reliable; it also predicts best" in shown and "\x1b" not in shown
    assert re.search(r"explains +99\.\d+% of the variance\ncore +consistency (99|100)", shown)
    assert all(
        f"<!-- {text} -->" in Path("m.svg").read_text() for text in ("prediction", "match of halves", "leverage")
    )
    table = in_process("show", "m.npz", "--slices", "WHO").splitlines()
    assert table[-7].split() == ["who", "residual", "leverage"] and table[-6].startswith(r"\x1b[2J[bold]x")

    sb.save_model(sb.Model(model.weights, model.factors), "bare.npz")
    with pytest.raises(sb.InputError, match="give its data"):
        in_process("show", "bare.npz", "--slices", "0")
    result = json.loads(in_process("show", "bare.npz", "--worst", "x.npz", "--slices", "0", "--json"))
    assert result["explained"] == pytest.approx(model.diagnostics.explained)
    assert [each["label"] for each in result["slices"]["who"]] == [s.label for s in model.diagnostics.slices(0)]


def test_a_sweep_that_skips_the_rank_says_where_to_look():
    sb.decompose(naive.full(planted((20, 15, 12), 3)), [1, 5], starts=1, output="m.npz")
    assert "; 5 predicts best. Try the ranks between 1 and 5 too" in in_process("show", "m.npz")


def test_worst_warns_once(caplog):
    data = naive.full(planted((6, 5, 4), 2))
    sb.decompose(data, 2, cell_weights=np.full(data.shape, 2.0), max_iters=2, output="m.npz")
    np.save("x.npy", data)
    assert "explained worst" in in_process("show", "m.npz", "--worst", "x.npy")
    assert caplog.text.count("all cells of these data count alike") == 1
