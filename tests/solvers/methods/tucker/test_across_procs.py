import json
import signal

import numpy as np
import pytest
from helpers import FLIGHTS, FOREVER, SHMBRIDGE, from_dense, mpiexec, program, random_tucker, relative_error, served

import shmbridge as sb

RANDOM = np.random.default_rng(0)
FIELD = random_tucker((12, 14, 10, 5), (3, 3, 3, 2))[...] + RANDOM.normal(size=(12, 14, 10, 5)) / 10
TALL = random_tucker((4, 200, 3), (2, 3, 2))[...] + RANDOM.normal(size=(4, 200, 3)) / 10
GRID = [[a, b, c, (0, 5)] for a in [(0, 2), (2, 12)] for b in [(0, 9), (9, 14)] for c in [(0, 4), (4, 10)]]
BRICKS = [
    [(0, 5), (0, 6), (0, 10), (0, 5)],
    [(0, 5), (6, 14), (0, 10), (0, 5)],
    [(5, 12), (0, 14), (0, 3), (0, 5)],
    [(5, 12), (0, 14), (3, 10), (0, 5)],
]


def test_any_parts_give_three_procs_the_model_of_one(processes, flights):
    cases = [
        (FIELD, {"boxes": GRID}),
        (FIELD.copy("F"), {"boxes": BRICKS}),
        (FIELD, {"parts": 1}),
        (TALL, {"parts": 3}),
    ]
    cases += [
        (TALL, {"boxes": [[(0, 1), (0, 200), (0, 3)], [(1, 4), (0, 200), (0, 3)]]}),
        (np.ones((1, 1)), {"parts": 1}),
    ]
    cases += [(from_dense(FIELD), {"boxes": GRID}), (flights, {"parts": 1}), (flights, {"parts": 3})]
    with served(processes, 3, "small_pieces") as fit:
        for x, layout in cases:
            is_dense = isinstance(x, np.ndarray)
            more = [{"tol": 0.1}, {"tol": 1e-11}, {"method": "ht", "rank": 2}] * is_dense
            for settings in {"rank": 2}, {"rank": 3}, *more:
                settings = {"method": "tucker"} | settings
                model, alone = fit(x, layout, **settings), sb.decompose(x, **settings)
                assert abs(model.error - alone.error) < 1e-10 and relative_error(alone[...], model[...]) < 1e-10
                assert model.report.get("worst_slices", [0])[0] or "tol" not in settings
            fit(np.ones((2, 2)), {"parts": 1}, method="ht", tol=0.1)  # which clears the rank
        for x, layout in cases[0], cases[-1]:
            for method in "als", "tucker":
                settings = {"method": method, "rank": 3, "scale": 1, "tol": 0, "max_iters": 3}
                guess = sb.decompose(x, **settings)
                model, alone = fit(x, layout, init=guess, **settings), sb.decompose(x, init=guess, **settings)
                assert relative_error(alone[...], model[...]) < 1e-9


def test_a_grid_of_blocks_is_never_copied(processes):
    shape = 128, 128, 128
    boxes = [[a, b, c] for a in [(0, 64), (64, 128)] for b in [(0, 64), (64, 128)] for c in [(0, 64), (64, 128)]]
    with sb.allocate(shape, boxes, meta="x.meta") as shared:
        for part in shared.parts:
            part.values[...] = RANDOM.random(part.box.lengths)
        shared.ask()
        consumer = processes.start(*mpiexec(2), *program("dense_memory", "x.meta"))
        shares = shared.wait().report["private_shares"]
    assert max(shares[2:]) < 0.3 and consumer.finish(0)


def test_a_stopped_run_resumes_from_its_checkpoint(processes, flights):
    command = *SHMBRIDGE, "run", FLIGHTS, "-n", 2, "-o", "m.npz"
    run = processes.start(*command, "--method", "tucker", "--rank", "4,3,2", *FOREVER).says("iteration")
    assert "resume from the checkpoint" in run.signal(signal.SIGTERM).finish(1).stderr
    report = json.loads(processes.run(*command, "--init", "m.npz", "--json").stdout)
    assert (report["method"], report["rank"], report["start"]) == ("tucker", [4, 3, 2], "given")
    assert report["error"] == pytest.approx(sb.decompose(flights, [4, 3, 2], method="tucker").error, rel=1e-4)
