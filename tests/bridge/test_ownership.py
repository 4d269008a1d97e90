"""Who may see, replace and remove what."""

import gc
import json
import os
import signal
import sys
import threading
from pathlib import Path

import pytest
from helpers import SHMBRIDGE, program, segments, two_box_tensor

import shmbridge as sb
from shmbridge.bridge.control import MUTEX, Control
from shmbridge.bridge.names import WriterId
from shmbridge.bridge.sweep import sweep


@pytest.mark.parametrize("umask", [0, 0o277])
def test_everything_is_private_whatever_the_umask(umask):
    before, previous = segments(), os.umask(umask)
    try:
        with sb.publish(two_box_tensor(), 2, "x.meta"), sb.attach("x.meta") as x:
            x.reply(sb.decompose(x, 3))
            paths = ["x.meta", *(f"/dev/shm/{name}" for name in segments() - before)]
            assert [os.stat(path).st_mode & 0o777 for path in paths] == [0o600] * 5
    finally:
        os.umask(previous)
    assert os.listdir() == []


def test_metadata_replaces_neither_a_live_run_nor_another_file():
    Path("notes.txt").write_text("mine")
    with pytest.raises(sb.InputError, match="is not shmbridge metadata"):
        sb.publish(two_box_tensor(), meta="notes.txt")
    with sb.publish(two_box_tensor(), meta="x.meta") as first:
        with pytest.raises(sb.InputError, match="still running"):
            sb.publish(two_box_tensor(), meta="x.meta")
        assert first.writer_id.run in Path("x.meta").read_text() and Path("notes.txt").read_text() == "mine"


def test_of_two_producers_that_start_together_the_second_to_finish_yields():
    with sb.Publication("x.meta") as slow, sb.publish(two_box_tensor(), meta="x.meta") as quick:
        slow.load(two_box_tensor())
        with pytest.raises(sb.InputError, match="still running"):
            slow.ask()
        slow.close()
        assert quick.writer_id.run in Path("x.meta").read_text()


def test_a_dropped_publication_is_removed(processes):
    before, shared = segments(), sb.publish(two_box_tensor())
    del shared
    gc.collect()
    processes.run(sys.executable, "-c", "import helpers, shmbridge as sb; x = sb.publish(helpers.two_box_tensor())")
    assert segments() == before


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_terminated_program_removes_its_run_and_still_dies_of_the_signal(processes, number):
    before = segments()
    processes.start(*program("holding_producer", "x.meta", "ready")).says("holding").signal(number).finish(-number)
    assert segments() == before and os.listdir() == []


def test_a_programs_own_signal_handler_is_left_alone():
    previous = signal.signal(signal.SIGTERM, print)
    with sb.publish(two_box_tensor()):
        assert signal.getsignal(signal.SIGTERM) is print
    assert signal.signal(signal.SIGTERM, previous) is print


def test_a_forked_child_that_exits_removes_nothing(processes):
    script = """if True:
        import os, sys, helpers, shmbridge as sb
        with sb.publish(helpers.two_box_tensor()) as shared:
            if os.fork() == 0:
                sys.exit()
            os.wait()
            print(sb.attach(shared.meta, timeout=0).nnz)"""
    assert processes.run(sys.executable, "-c", script).stdout == f"{two_box_tensor().nnz}\n"


def test_ls_and_clean_tell_the_living_from_the_dead(processes):
    def run_of(name):
        return Path(name).read_text().split('"')[1]

    def listed():
        return {run["run"]: run for run in json.loads(processes.run(*SHMBRIDGE, "ls", "--json").stdout)["runs"]}

    names = "live", "stopped", "dead", "held"
    started = {name: processes.start(*program("holding_producer", name, "ready")).says("holding") for name in names}
    with sb.attach("held"):
        started["stopped"].signal(signal.SIGSTOP)
        for name in "dead", "held":
            started[name].signal(signal.SIGKILL).finish()
        runs = listed()
        assert [runs[run_of(name)]["alive"] for name in names] == [True, True, False, False]
        assert [runs[run_of(name)]["state"] for name in names] == ["READY", "READY", "READY", "RUNNING"]
        assert runs[run_of("live")]["bytes"] > 4000 and 0 <= runs[run_of("live")]["age_seconds"] < 600
        assert "a consumer holds it" in processes.run(*SHMBRIDGE, "ls").stdout
        assert "removed 1 run" in processes.run(*SHMBRIDGE, "clean").stdout
        assert set(runs) - set(listed()) == {run_of("dead")}
    for name in "live", "stopped":
        started[name].signal(signal.SIGKILL).finish()
    with sb.publish(two_box_tensor(), meta="dead") as shared:  # the next run sweeps, and reuses the name
        assert not set(listed()) & set(runs) and run_of("dead") == shared.writer_id.run


def test_looking_at_a_dead_run_does_not_hinder_its_sweep(processes):
    processes.start(*program("holding_producer", "x.meta", "ready")).says("holding").signal(signal.SIGKILL).finish()
    run = Path("x.meta").read_text().split('"')[1]
    with Control.open(WriterId(run, 0)):
        assert list(sweep()) == [run]


def test_racing_sweepers_never_take_a_live_run(processes):
    script = "from shmbridge.bridge.sweep import sweep\nprint('sweeping')\nwhile True: sweep()"
    sweepers = [processes.start(sys.executable, "-c", script).says("sweeping") for _ in range(2)]
    x = two_box_tensor()
    for _ in range(200):
        with sb.publish(x) as shared, sb.attach(shared.meta, timeout=0) as attached:
            assert attached.parts[0].values.sum() == x.values.sum()
    assert [sweeper.status for sweeper in sweepers] == [None, None]


def test_orphans_are_swept_and_strangers_files_are_not():
    orphan, other = Path(f"/dev/shm/shmbridge-{'a' * 32}-0-result-1"), Path(f"/dev/shm/shmbridge-notes-{os.getpid()}")
    orphan.write_text("x"), other.write_text("x")
    sweep()
    assert not orphan.exists() and other.exists()
    other.unlink()


def test_a_mutex_held_by_a_stopped_process_hangs_nobody():
    with sb.publish(two_box_tensor()) as shared, Control.open(shared.writer_id) as stopped:
        assert stopped.try_lock(MUTEX)
        with pytest.raises(sb.WaitTimeoutError, match="a stopped process holds"):
            sb.attach(shared.meta, timeout=0)
        with pytest.raises(LookupError):  # not a time-out: a consumer may be at work
            shared.wait(0, give_up=LookupError)
        threading.Timer(1, stopped.unlock, [MUTEX]).start()
        shared.ask()
        assert shared.round == 2


def test_a_close_is_recorded_past_a_consumer_stopped_in_mid_edit():
    with sb.publish(two_box_tensor()) as shared, Control.open(shared.writer_id) as stopped:
        with stopped.edit() as record:
            shared.close()
            record.ticket += 1
        assert (stopped.read().closed, stopped.read().ticket) == (1, 1)
