"""A fit with an output file loses little however it is stopped, and never costs another model its file."""

import os
import pty
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import naive
import numpy as np
import pytest
from helpers import (
    BIN,
    FLIGHTS,
    FOREVER,
    PATIENCE,
    SHMBRIDGE,
    in_process,
    mpiexec,
    program,
    random_model,
    two_box_tensor,
)

import shmbridge as sb
from shmbridge.bridge.sweep import sweep
from shmbridge.jobs.consumer import output
from shmbridge.parallel.team import Team

STOPS = [(signal.SIGTERM, "stopped by SIGTERM"), (signal.SIGHUP, "stopped by SIGHUP"), (signal.SIGINT, "interrupted")]


def is_checkpoint_of(x, path="m.npz"):
    saved = sb.load_model(path)
    return saved.stop_reason == "interrupted" and saved.fit == pytest.approx(naive.fit(x, saved))


@pytest.mark.parametrize(("number", "message"), STOPS)
def test_a_signal_to_run_leaves_a_checkpoint_that_resumes(processes, flights, number, message):
    command = *SHMBRIDGE, "run", FLIGHTS, "--method", "als", "-n", "2", "-o", "m.npz", *FOREVER
    *_, advice, last = processes.start(*command).says("iteration 3:").signal(number).finish(1).stderr.splitlines()
    assert advice.endswith(f"--init {Path('m.npz').absolute()}") and last == f"shmbridge: {message}"
    assert is_checkpoint_of(flights) and os.listdir() == ["m.npz"]
    resumed, done = sb.decompose(flights, init="m.npz", method="als", max_iters=1), len(sb.load_model("m.npz").history)
    assert resumed.fit == pytest.approx(sb.decompose(flights, method="als", tol=0, max_iters=done + 1).fit, abs=1e-8)


@pytest.mark.parametrize("loss", ["gaussian", "poisson", "negative-binomial:2"])
def test_a_stop_during_the_start_saves_a_model_of_the_rank_that_was_asked_for(processes, loss):
    stopping = (
        "logging.getLogger('shmbridge.solvers.judge.search.fit').addFilter("
        "lambda record: 'for a start' in record.getMessage() and signal.raise_signal(15))"
    )
    assert "resume from" in own_script(processes, stopping, method="auto", loss=loss).finish(1).stderr
    saved = sb.load_model("m.npz")
    assert (saved.rank, saved.stop_reason, saved.history) == (3, "interrupted", [])
    assert "component 3" in in_process("show", "m.npz", "--plot", "m.png")
    assert sb.decompose(two_box_tensor(), init=saved, loss=loss).stop_reason == "converged"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_every_process_as_from_a_batch_system(processes, flights, number):
    run = processes.start(*SHMBRIDGE, "run", FLIGHTS, "-n", "2", "-o", "m.npz", *FOREVER).says("iteration 3:")
    for pid in run.family():
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    assert "resume from the checkpoint" in run.finish(1).stderr and is_checkpoint_of(flights)


def test_the_procs_save_when_run_is_killed(processes, flights):
    settings = "--method", "gcp", "--loss", "poisson", "-o", "m.npz", *FOREVER
    processes.start(*SHMBRIDGE, "run", FLIGHTS, *settings).says("epoch 2:").signal(signal.SIGKILL).finish()
    saved = sb.load_model("m.npz")
    assert saved.loss == pytest.approx(naive.poisson_loss(flights, saved)) and os.listdir() == ["m.npz"]


@pytest.mark.parametrize("procs", [1, 2])
@pytest.mark.parametrize(("number", "message"), [(signal.SIGKILL, "died"), (signal.SIGINT, "closed the tensor")])
def test_a_consumer_saves_when_its_producer_ends(processes, procs, number, message):
    producer = processes.start(*program("holding_producer", "x.meta", "ready")).says("holding")
    consumer = processes.start(*mpiexec(procs), *SHMBRIDGE, "consume", "x.meta", "-o", "m.npz", *FOREVER)
    consumer.says("iteration 1:")
    producer.signal(number).finish()
    assert f"the producer {message}" in consumer.finish(1).stderr and "--init" in consumer.stderr
    assert is_checkpoint_of(two_box_tensor())
    sweep()


@pytest.mark.parametrize(("number", "message"), STOPS)
def test_a_consumer_saves_on_a_signal_to_any_proc(processes, number, message):
    with sb.publish(two_box_tensor(), 2, "x.meta", rank=3) as shared:
        consumer = processes.start(*mpiexec(2), *SHMBRIDGE, "consume", "x.meta", "-o", "m.npz", *FOREVER)
        os.kill(consumer.says("iteration 1:").procs()[-1], number)
        with pytest.raises(sb.PeerError, match=message):
            shared.wait()
    assert "Traceback" not in consumer.finish(1).stderr and is_checkpoint_of(two_box_tensor())


@pytest.mark.system
def test_a_terminal_that_hangs_up(flights):
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "--wait", *SHMBRIDGE, "run", FLIGHTS, "-o", "m.npz", *FOREVER]
    with subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as run:
        os.close(theirs)
        shown = b""
        while b"iteration" not in shown and select.select([ours], [], [], PATIENCE)[0]:
            shown += os.read(ours, 4096)
        os.close(ours)
    assert run.returncode and is_checkpoint_of(flights)


@pytest.mark.skipif("SHMBRIDGE_MPIEXEC" in os.environ, reason="it needs a launcher whose procs outlive it")
def test_procs_save_when_their_launcher_is_killed(processes):
    launcher = BIN / "mpiexec.gforker", "-n", 2
    with sb.publish(two_box_tensor(), 2, "x.meta", rank=3):
        consumer = processes.start(*launcher, *SHMBRIDGE, "consume", "x.meta", "-o", "m.npz", *FOREVER)
        consumer.says("iteration 1:").signal(signal.SIGKILL).finish()
    assert is_checkpoint_of(two_box_tensor())


def test_an_output_that_only_run_itself_can_name(processes):
    processes.run("sh", "-c", '"$@" -o /dev/fd/9 9>m.npz', "sh", *SHMBRIDGE, "run", FLIGHTS, "--max-iters", 1)
    assert sb.load_model("m.npz").rank == 16


def own_script(processes, before="", **fit):
    """A user's program, in which every iteration is as slow as `before` makes it."""
    fit = {"method": "als", "tol": 0, "max_iters": 10**8, "output": "m.npz"} | fit
    script = f"""if True:
        import logging, signal, time, helpers, numpy as np, shmbridge as sb
        from shmbridge.solvers.core.rows import shared
        logging.basicConfig(level=logging.INFO)
        {before}
        sb.decompose(helpers.two_box_tensor(), 3, **{fit})"""
    return processes.start(sys.executable, "-c", script)


SLOW = "solve = shared.pseudo_inverse; shared.pseudo_inverse = lambda *a: time.sleep(0.2) or solve(*a)"


@pytest.mark.parametrize(
    ("number", "last"), [(signal.SIGTERM, "stopped by SIGTERM"), (signal.SIGINT, "KeyboardInterrupt")]
)
def test_a_users_own_script_saves(processes, number, last):
    fit = own_script(processes).says("iteration 1:").signal(number).finish()
    assert fit.status and f"{last}\n" in fit.stderr and is_checkpoint_of(two_box_tensor())


def test_a_signal_that_the_program_has_a_use_for_is_left_to_it(processes):
    fit = own_script(processes, "signal.signal(signal.SIGHUP, lambda *_: print('reloaded'))").says("iteration 1:")
    assert fit.signal(signal.SIGHUP).says("reloaded").status is None
    assert "stopped by SIGTERM" in fit.signal(signal.SIGTERM).finish(1).stderr


def test_slow_iterations_are_saved_before_any_signal(processes):
    own_script(processes, SLOW, checkpoint_every=1000).says("iteration 1:").signal(signal.SIGKILL).finish()
    saved = sb.load_model("m.npz")
    assert saved.stop_reason == "checkpoint" and saved.fit == pytest.approx(naive.fit(two_box_tensor(), saved))


def test_a_second_ctrl_c_does_not_wait_for_the_iteration(processes):
    stuck = (
        "solve, calls = shared.pseudo_inverse, iter(range(99)); shared.pseudo_inverse = lambda *a: "
        "(next(calls) > 2 and (signal.raise_signal(2), time.sleep(1.1), signal.raise_signal(2), time.sleep(999)), "
        "time.sleep(0.2), solve(*a))[-1]"
    )
    fit = own_script(processes, stuck).finish(-signal.SIGINT)
    assert "resume from the checkpoint" in fit.stderr and len(sb.load_model("m.npz").history) == 1


def test_sigterm_while_the_model_is_being_saved_waits_for_it(processes):
    saving = "savez = np.savez; np.savez = lambda *a, **k: (signal.raise_signal(signal.SIGTERM), savez(*a, **k))"
    own_script(processes, saving, max_iters=1).finish(-signal.SIGTERM)
    assert sb.load_model("m.npz").stop_reason == "max_iters"


def test_a_checkpoint_goes_beside_a_finished_model_and_may_replace_the_one_it_resumed_from(processes, flights):
    def stopped(*words):
        run = processes.start(*SHMBRIDGE, "run", FLIGHTS, "-o", "best.npz", *words, *FOREVER).says("iteration 3:")
        return run.signal(signal.SIGTERM).finish(1).stderr.splitlines()[-2]

    sb.decompose(flights, output="best.npz")
    finished = Path("best.npz").read_bytes()
    assert stopped().endswith("/best.checkpoint.npz") and is_checkpoint_of(flights, "best.checkpoint.npz")
    assert stopped("--seed", "1").endswith("/best.checkpoint-2.npz")
    assert stopped("--init", "best.checkpoint.npz").endswith("/best.checkpoint.npz")
    assert Path("best.npz").read_bytes() == finished
    assert stopped("--init", "best.npz").endswith("/best.npz") and is_checkpoint_of(flights, "best.npz")
    assert len(os.listdir()) == 3


def test_a_finished_fit_takes_the_name_and_removes_its_own_checkpoint(caplog):
    sb.save_model(random_model((2, 2), 1), "m.npz")
    for name in "m.npz.0123abcd.tmp", "m.npz.4567abcd.tmp":
        Path(name).touch()
    os.utime("m.npz.0123abcd.tmp", (0, 0))  # as a process left it that was killed long ago
    model = sb.decompose(two_box_tensor(), 3, output="m.npz", checkpoint_every=1e-9)
    assert caplog.text.count("checkpoints go to") == 1 and sorted(os.listdir()) == ["m.npz", "m.npz.4567abcd.tmp"]
    assert sb.load_model("m.npz").report == model.report


def test_a_model_that_another_run_finishes_meanwhile_stays():
    checkpoints, theirs = (
        output.Checkpoints(output.Output.checked("m.npz", None), None, None, Team()),
        random_model((2, 2), 2),
    )
    checkpoints.save(random_model((2, 2), 1), 0)
    sb.save_model(theirs, "m.npz")
    checkpoints.save(random_model((2, 2), 3), 0)
    assert [sb.load_model(name).rank for name in ("m.npz", "m.checkpoint.npz")] == [2, 3]


def test_a_checkpoint_that_cannot_be_written_does_not_end_the_fit(monkeypatch, caplog):
    savez, failures = np.savez, iter([OSError(122, "Disk quota exceeded")])

    def failing_once(*arguments, **members):
        for failure in failures:
            raise failure
        savez(*arguments, **members)

    monkeypatch.setattr(np, "savez", failing_once)
    sb.decompose(two_box_tensor(), 3, max_iters=2, output="m.npz", checkpoint_every=1e-9)
    assert "quota" in caplog.text and sb.load_model("m.npz").stop_reason == "max_iters"


@pytest.mark.parametrize(
    ("step", "cost", "every", "expected"),
    [
        (0.25, 0, None, [5, 10, 20, 40, 80, 160, 320, 500]),
        (0.25, 0, 250, [250, 500]),
        (100, 0, 250, [100, 200, 300, 400, 500, 600]),
        (1, 7, None, [1, 148, 295, 442, 589]),
    ],
)
def test_when_checkpoints_are_due(monkeypatch, step, cost, every, expected):
    clock, times = SimpleNamespace(now=0, monotonic=lambda: clock.now), []
    monkeypatch.setattr(output, "time", clock)
    checkpoints = output.Checkpoints(output.Output.checked("m.npz", every), None, None, Team())
    while clock.now < 600:
        clock.now += step
        if checkpoints.is_due(step):
            times.append(clock.now)
            clock.now += cost
            checkpoints.save(random_model((2, 2), 1), times[-1])
    assert times == expected
