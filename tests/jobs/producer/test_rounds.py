"""What carries over from round to round, and what a producer may not do during one."""

import logging
import signal
from pathlib import Path

import naive
import numpy as np
import pytest
from helpers import FOREVER, SHMBRIDGE, mpiexec, random_model, random_tucker, two_box_tensor

import shmbridge as sb
from shmbridge.bridge.tables import read_model, write_model


def window(days, shops="abc"):
    """Rank 1 and exact, but that day 5 was lost."""
    values = np.outer([10 + day for day in days], [ord(shop) for shop in shops]) * (np.array(days) != 5)[:, None]
    return sb.DenseTensor(values, {"day": days, "shop": list(shops)}).to_sparse()


def hidden(shared):
    """The labels of the cells that a consumer is told are missing."""
    with sb.attach(shared.meta, timeout=0) as x:
        seen = naive.observed_cells(x.shape, x.request.get("missing", sb.Missing()))
        x.reply(random_model(x.shape, 1))
        cells = [
            {name: x.labels.text(m, cell[m]) for m, name in enumerate(x.labels.names)} for cell in np.argwhere(~seen)
        ]
    shared.wait()
    return {"".join(text for _, text in sorted(cell.items())) for cell in cells}


def outage(text):
    Path("outage.csv").write_text(text)
    return "outage.csv"


DAYS = list(range(1, 9))
FORMS = {
    "file": lambda x: outage("day\n5\n"),
    "range": lambda x: outage("day,shop\n4.5..5.5,*\n"),
    "box": lambda x: x.labels.box(day=5),
    "cells": lambda x: sb.Missing([[4, 4, 4], [0, 1, 2]]),
    "array": lambda x: naive.dense(x) == 0,
}


@pytest.mark.parametrize("form", FORMS)
def test_missing_cells_follow_their_labels(form):
    day_5, x = {"5a", "5b", "5c"}, window(DAYS)
    with sb.publish(x, missing=FORMS[form](x)) as shared:
        Path("outage.csv").unlink(missing_ok=True)
        assert hidden(shared) == day_5
        moved = window([9, 5, 2], "ca")
        for later, expected in [
            (window(list(range(2, 10))), day_5),
            (window([6, 7]), set()),
            (window([3, 4, 5], "abcd"), day_5 | ({"5d"} if form not in ("cells", "array") else set())),
            (
                sb.SparseTensor(moved.coords[::-1], moved.values, labels={"shop": ["c", "a"], "day": [2, 5, 9]}),
                {"5a", "5c"},
            ),
        ]:
            shared.load(later)
            shared.ask()
            assert hidden(shared) == expected


def test_the_lost_day_is_predicted_after_the_window_moves():
    with sb.publish(window(DAYS), missing=outage("day\n5\n"), rank=1) as shared:
        shared.load(window(list(range(2, 10))))
        shared.ask()
        with sb.attach(shared.meta) as x:
            x.reply(sb.decompose(x))
        model = shared.wait()
    assert model.predict(day=6, shop="a") == pytest.approx(16 * 97) and model.predict(day=5, shop="a") > 1000


def test_a_files_range_takes_in_new_labels_and_a_box_only_its_own():
    x = window(DAYS, "a")
    for missing, expected in (outage("day\n7..9\n"), {"7a", "8a", "9a"}), (x.labels.box(day=(7, 9)), {"7a", "8a"}):
        with sb.publish(x, missing=missing) as shared:
            shared.load(window([6, 7, 8, 9, 10], "a"))
            shared.ask()
            assert hidden(shared) == expected


def test_parts_without_labels_keep_the_last_ones_or_are_refused():
    with sb.publish(window(DAYS), missing=outage("day\n5\n")) as shared:
        shared.load(window(list(range(2, 10))))
        shared.ask()
        shared.reallocate((8, 3), [[(0, 8), (0, 3)]], [1])
        shared.ask()
        assert hidden(shared) == {"30", "31", "32"}
        shared.reallocate((9, 3), [[(0, 9), (0, 3)]], [1])
        with pytest.raises(sb.InputError, match="go by the labels of day, which now has none"):
            shared.ask()
        shared.ask(missing="none")


@pytest.mark.parametrize("text", ["day,shop\n15,*\n", "4 *\n"], ids=["labels", "indices"])
def test_a_servers_own_file_follows_the_labels(processes, text):
    def load(first):
        days = np.arange(first, first + 6)
        values = np.outer(days * (days != 15), [1.0, 2])
        shared.load(
            sb.DenseTensor(values, {"day": [f"{day}" if text[0] == "d" else f"d{day}" for day in days], "shop": None})
        )
        return values

    def is_right(first):
        predicted, days = shared.wait()[:, 0], np.arange(first, first + 6)
        return predicted[days != 15] == pytest.approx(days[days != 15]) and predicted.min() > 10

    processes.start(*mpiexec(2), *SHMBRIDGE, "consume", "x.meta", "--serve", "--rank", 1, "--missing", outage(text))
    with sb.Publication("x.meta") as shared:
        for first in 11, 16, 13:
            values = load(first)
            assert is_right(first)
        shared.reallocate((6, 2), [[(0, 6), (0, 2)]])  # with no labels
        shared.parts[0].values[:] = values
        assert is_right(13)
        outage("day\n9\n15\n18\n" if text[0] == "d" else "2 *\n5 *\n")
        load(13)
        shared.parts[0].values[5] = 0
        assert shared.wait()[5, 0] > 10


def test_a_producers_loss_survives_a_new_method_and_its_guess_yields_to_one(caplog):
    x = two_box_tensor()
    with sb.publish(naive.dense(x), loss="poisson", rank=2, max_iters=1, tol=0) as shared:
        shared.ask(method="gcp", epoch_iters=5)
        with sb.attach(shared.meta) as attached:
            attached.reply(sb.decompose(attached))
        model = shared.wait()
        assert model.loss == pytest.approx(naive.poisson_loss(x, model)) and len(model.history) == 1
        assert not caplog.records
        shared.ask(init=model)
        with sb.attach(shared.meta) as attached:
            attached.reply(sb.decompose(attached, method="ht"))
    assert "dropped the producer's guess" in caplog.text and "dropped `loss='poisson'`" in caplog.text


def padded_as_cp(model, **report):
    """A Tucker guess in the form without a core that docs/protocol.md describes."""
    width = max(model.ranks)
    factors = [np.pad(factor, ((0, 0), (0, width - factor.shape[1]))) for factor in model.factors]
    return sb.Model(np.ones(width), factors, report={"stands_for": "Tucker", "ranks": list(model.ranks)} | report)


def offer_guess(shared, guess):
    """Put another guess in the place of the first round's, as a producer in another language might."""
    Path("/dev/shm", shared.writer_id.guess(1)).unlink()
    write_model(shared.writer_id.guess(1), guess)


def test_a_tucker_guess_is_stored_as_protocol_1_says_and_reaches_the_consumer_as_a_tucker_model():
    x, fit = two_box_tensor(), {"tol": 0, "max_iters": 1}
    guess = random_tucker(x.shape, (2, 3, 2))
    with sb.publish(x, init=guess, **fit) as shared:
        stored = read_model(shared.writer_id.guess(1))
        assert all(map(np.array_equal, stored.factors, padded_as_cp(guess).factors))
        assert stored.report.items() >= padded_as_cp(guess).report.items()
        with sb.attach(shared.meta) as attached:
            assert isinstance(attached.guess, sb.TuckerModel)
            assert attached.guess.ranks == (2, 3, 2)
            assert all(map(np.array_equal, attached.guess.factors, guess.factors))
            attached.reply(sb.decompose(attached))
        assert shared.wait().error == pytest.approx(sb.decompose(x, init=guess, **fit).error)


@pytest.mark.parametrize("report", [{"ranks": [2, 9, 2]}, {"ranks": None}, {"stands_for": "train"}], ids=str)
def test_a_padded_guess_that_makes_no_tucker_model_is_refused(report):
    x = two_box_tensor()
    guess = random_tucker(x.shape, (2, 3, 2))
    with sb.publish(x, init=guess) as shared:
        offer_guess(shared, padded_as_cp(guess, **report))
        with pytest.raises(sb.InputError, match="expected the producer's guess to"):
            sb.attach(shared.meta)


class Meddler(logging.Handler):
    """Acts as the first iteration ends."""

    def __init__(self, act):
        super().__init__()
        self.act = act

    def emit(self, record):
        if record.getMessage().startswith("iteration 1:"):
            self.act()


def swap_first_two(array):
    array[..., :2] = array[..., 1::-1].copy()


@pytest.mark.parametrize(
    ("layout", "change"),
    [
        ({}, lambda part: part.values.__imul__(2)),
        ({}, lambda part: swap_first_two(part.values)),
        ({}, lambda part: swap_first_two(part.coords)),
        ({"interleaved": True}, lambda part: swap_first_two(part.coords)),
        (None, lambda part: swap_first_two(part.values)),
    ],
)
def test_writing_to_the_parts_during_a_fit_fails_the_round(layout, change, caplog, monkeypatch):
    array = np.asfortranarray(np.random.default_rng(0).random((6, 5, 4)))
    x = array if layout is None else sb.as_tensor(array).to_sparse()
    with sb.publish(x, 2, rank=2, max_iters=3, **layout or {}) as shared:
        caplog.set_level(logging.INFO, "shmbridge")
        monkeypatch.setattr(logging.getLogger("shmbridge"), "handlers", [Meddler(lambda: change(shared.parts[1]))])
        with pytest.raises(sb.InputError), sb.attach(shared.meta) as attached:
            sb.decompose(attached, output="m.npz")
        with pytest.raises(sb.InputError, match=r"the producer wrote to its part \[3, 6\) x .* during the round"):
            shared.wait()
    assert not Path("m.npz").exists() or sb.load_model("m.npz").stop_reason == "checkpoint"


def test_a_write_before_the_consumer_has_begun_fails_the_round_too():
    with sb.publish(two_box_tensor(), rank=2) as shared, sb.attach(shared.meta) as x:
        shared.parts[0].values[:] *= 2
        x.reply(sb.decompose(x))
        with pytest.raises(sb.InputError, match="wrote to its part"):
            shared.wait()
        shared.ask()
        x.next_round()
        x.reply(model := sb.decompose(x))
        assert shared.wait().fit == model.fit


def test_a_checkpoint_of_changed_parts_is_not_saved(processes):
    sb.decompose(two_box_tensor(), 2, output="m.npz")
    finished, words = Path("m.npz").read_bytes(), ("-o", "m.npz", "--init", "m.npz", "--checkpoint-every", 1000)
    with sb.publish(two_box_tensor(), meta="x.meta") as shared:
        consumer = processes.start(*SHMBRIDGE, "consume", "x.meta", *words, *FOREVER).says("iteration 1:")
        shared.parts[0].values[:] *= 2
        consumer.signal(signal.SIGTERM).finish(1)
    assert "wrote to its part" in consumer.stderr
    assert Path("m.npz").read_bytes() == finished or sb.load_model("m.npz").stop_reason == "checkpoint"


def test_a_solver_of_ones_own_is_guarded_from_its_check_on():
    with sb.publish(two_box_tensor()) as shared, sb.attach(shared.meta) as x:
        x.check()
        shared.parts[0].values[0] += 1
        with pytest.raises(sb.InputError, match="wrote to its part"):
            x.reply(random_model(x.shape, 1))


def test_one_proc_finds_the_change_and_the_server_goes_on(processes):
    words = "consume", "x.meta", "--serve", "-o", "m.npz", "--checkpoint-every", "0.01"
    server = processes.start(*mpiexec(2), *SHMBRIDGE, *words)
    with sb.publish(two_box_tensor(), 2, "x.meta", rank=2, tol=0, max_iters=10**8) as shared:
        server.says("iteration 1:")
        shared.parts[1].values[-1] += 1
        with pytest.raises(sb.InputError, match="wrote to its part"):
            shared.wait()
        shared.ask(max_iters=2)
        assert shared.wait().rank == 2
    server.finish(0)
