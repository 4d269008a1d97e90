"""`run` starts its consumers first. Its input is a pipe here, so that they wait for as long as a test needs."""

import os
import signal
import sys
from pathlib import Path

import pandas as pd
import pytest
from helpers import FLIGHTS, SHMBRIDGE, mpiexec, wait_until

ENTRIES = "1 1 1 2\n2 2 2 3\n"


def reading(processes, procs):
    """A run whose procs have loaded LLVM, and have not started MPI."""
    os.mkfifo("x.tns")
    run = processes.start(*SHMBRIDGE, "run", "x.tns", "-n", procs, "--rank", 2, "-o", "m.npz").says("reading")

    def maps():
        return [Path(f"/proc/{pid}/maps").read_text() for pid in run.procs()]

    wait_until(lambda: sum("llvmlite" in text for text in maps()) == procs, "the procs to load LLVM")
    assert not any("libmpi" in text for text in maps())
    return run


@pytest.mark.parametrize("procs", [1, 2])
@pytest.mark.parametrize(
    ("text", "status", "last"), [(ENTRIES, 0, "saved "), (ENTRIES + "3 3\n", 2, "shmbridge: x.tns: line 3: expected")]
)
def test_consumers_wait_while_the_input_is_read(processes, procs, text, status, last):
    run = reading(processes, procs)
    Path("x.tns").write_text(text)
    run.finish(status)
    assert (run.stderr + run.stdout).splitlines()[-1].startswith(last) and "Traceback" not in run.stderr


@pytest.mark.parametrize("procs", [1, 2])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_waiting_consumers_end_with_run(processes, procs, number):
    before = set(os.listdir("/dev/shm"))
    run = reading(processes, procs).signal(number).finish(-9 if number == signal.SIGKILL else 1)
    assert "Traceback" not in run.stderr and set(os.listdir("/dev/shm")) <= before


@pytest.mark.parametrize("procs", [1, 2])
def test_a_consumer_that_is_killed_while_it_waits(processes, procs):
    before = set(os.listdir("/dev/shm"))
    run = reading(processes, procs)
    os.kill(run.procs()[-1], signal.SIGKILL)
    wait_until(lambda: not run.procs(), "the other procs to end")
    Path("x.tns").write_text(ENTRIES)
    assert "before they replied" in run.finish(1).stderr and set(os.listdir("/dev/shm")) <= before


def test_a_lone_consumer_is_a_copy_of_run_with_its_own_group_and_output(processes):
    run = reading(processes, 1)
    (consumer,) = run.procs()
    assert Path(f"/proc/{consumer}/cmdline").read_text() == Path(f"/proc/{run.pid}/cmdline").read_text()
    assert os.getpgid(consumer) != os.getpgid(run.pid)
    assert os.readlink(f"/proc/{consumer}/fd/2") != os.readlink(f"/proc/{run.pid}/fd/2")
    run.signal(signal.SIGINT).finish(1)


def test_a_forker_that_lingers_is_not_waited_for(processes):
    forker = Path("mpiexec.gforker").absolute()
    forker.write_text(
        f"""#!{sys.executable}
import signal, subprocess, sys
subprocess.run({mpiexec(2)} + sys.argv[3:])
signal.signal(signal.SIGINT, lambda *_: open("asked to end", "w"))
signal.pause()"""
    )
    forker.chmod(0o700)
    processes.run(*SHMBRIDGE, "run", FLIGHTS, "-n", 2, "--max-iters", 1, env={"SHMBRIDGE_MPIEXEC": str(forker)})
    assert os.listdir() == [forker.name]


def test_clean_text_is_read_without_pandas(processes):
    script = f"import sys, shmbridge; shmbridge.read({str(FLIGHTS)!r}); print('pandas' in sys.modules)"
    assert processes.run(sys.executable, "-c", script).stdout == "False\n"


def test_tables_are_read_without_pandas(processes):
    times = ["2021-03-01T10:00:00Z", "2021-03-02T11:30:00Z", None]
    table = pd.DataFrame({"when": times, "who": ["a", None, "b"], "size": [1, 2, 3], "value": [1.5, 2, None]})
    table.to_csv("t.csv", index=False)
    table.to_parquet("t.parquet")
    read = "shmbridge.read(name, modes='when:day,who,size', value='value', timezone='Europe/Zurich')"
    script = f"import sys, shmbridge; [{read} for name in ('t.csv', 't.parquet')]; print('pandas' in sys.modules)"
    assert processes.run(sys.executable, "-c", script).stdout == "False\n"
