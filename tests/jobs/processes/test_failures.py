"""Real processes that raise, exit, stop and die. `finish` also checks that none is orphaned."""

import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

import naive
import pytest
from helpers import FLIGHTS, FOREVER, SHMBRIDGE, in_own_mounts, mpiexec, program, two_box_tensor, wait_until

import shmbridge as sb
from shmbridge.bridge.sweep import sweep


@pytest.fixture(autouse=True)
def mpi_leaves_nothing():
    before = set(os.listdir("/dev/shm"))
    yield
    assert not {name for name in set(os.listdir("/dev/shm")) - before if name.startswith("mpich")}


def consume(processes, procs, *arguments):
    return processes.start(*(mpiexec(procs) if procs > 1 else []), *SHMBRIDGE, "consume", "x.meta", *arguments)


@pytest.mark.parametrize(
    ("fault", "stage", "message"),
    [
        ("raise", "attaching", "consumer proc 1 failed: RuntimeError: boom"),
        ("raise", "own-code", "consumer proc 1 failed: RuntimeError: boom"),
        ("raise", "solving", "consumer proc 1 failed: RuntimeError: boom"),
        ("raise", "replying", "consumer proc 0 failed: RuntimeError: boom"),
        ("raise", "unguarded", "consumer proc 1 failed: RuntimeError: boom"),
        ("raise", "calling-fail", "consumer proc 1 failed: RuntimeError: boom"),
        ("return", "own-code", "proc 1 went on to leave|left without a reply"),
        *(("exit", stage, "SystemExit: 3") for stage in ("attaching", "solving", "replying")),
        *(("kill", stage, "killed, or exited") for stage in ("attaching", "solving", "replying")),
    ],
)
def test_a_faulty_proc_fails_the_round(processes, fault, stage, message):
    with sb.publish(two_box_tensor(), 2, "x.meta", rank=3) as shared:
        consumer = processes.start(*mpiexec(2), *program("faulty_consumer", "x.meta", fault, stage))
        with pytest.raises(sb.PeerError, match=message):
            shared.wait()
        assert consumer.finish().status != 0


@pytest.mark.parametrize(
    ("procs", "number", "message"),
    [
        (1, signal.SIGINT, "interrupted"),
        (1, signal.SIGTERM, "stopped by SIGTERM"),
        (2, signal.SIGINT, "failed"),
        (2, signal.SIGTERM, "failed"),
        (2, signal.SIGKILL, "failed"),
    ],
)
def test_a_signal_to_the_consumer_or_its_launcher(processes, procs, number, message):
    with sb.publish(two_box_tensor(), 2, "x.meta", rank=3) as shared:
        consumer = consume(processes, procs, *FOREVER).says("iteration 1:").signal(number)
        with pytest.raises(sb.PeerError, match=message):
            shared.wait()
        assert "Traceback" not in consumer.finish().stderr


@pytest.mark.skipif("SHMBRIDGE_MPIEXEC" in os.environ, reason="it watches MPICH's start-up")
@pytest.mark.parametrize(
    ("words", "number"), [(["consume", "x.meta"], signal.SIGINT), (["publish", FLIGHTS, "--meta", "x"], signal.SIGTERM)]
)
def test_a_signal_ends_a_proc_that_waits_for_mpi_to_start(processes, words, number):
    job = processes.start(*mpiexec(1), *SHMBRIDGE, *words, ":", "-n", 1, "sleep", 1000)

    def mapped_by_mpich():
        return [(pid, name) for pid in job.procs() for name in re.findall(r"/dev/shm/mpich\w+", maps_of(pid))]

    pid, name = wait_until(mapped_by_mpich, "MPI to begin")[0]
    os.kill(pid, number)
    assert job.finish().status
    os.unlink(name)


def test_ctrl_c_ends_a_script_whose_other_proc_never_attaches(processes):
    script = """if True:
        from mpi4py import MPI
        import shmbridge as sb, signal
        sb.Publication(comm=MPI.COMM_WORLD).close()
        if MPI.COMM_WORLD.rank:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            sb.attach("x.meta", comm=MPI.COMM_WORLD)"""
    run = processes.run(*mpiexec(2), sys.executable, "-c", script, status=None)
    assert run.status


def maps_of(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/maps").read_text()
    return ""


@pytest.mark.parametrize(
    ("stage", "extras", "number", "message"),
    [
        ("ready", [], signal.SIGKILL, "the producer died"),
        ("ready", ["fork"], signal.SIGKILL, "the producer died"),
        ("ready", [], signal.SIGINT, "the producer closed"),
        ("writing", ["fork"], signal.SIGKILL, "the producer died while this consumer waited for READY"),
    ],
)
def test_consumers_end_with_their_producer(processes, stage, extras, number, message):
    producer = processes.start(*program("holding_producer", "x.meta", stage, *extras)).says("holding")
    consumer = consume(processes, 2, *FOREVER).says("iteration 1:" if stage == "ready" else "waiting for READY")
    producer.signal(number)
    assert consumer.finish(1).stderr.count(message) == 1 and "Traceback" not in consumer.stderr
    sweep()


def test_a_dead_runs_metadata_is_never_taken_for_live_data(processes, flights):
    processes.start(*program("holding_producer", "x.meta", "ready")).says("holding").signal(signal.SIGKILL).finish()
    with pytest.raises(sb.WaitTimeoutError, match="left by a run that has ended"):
        sb.attach("x.meta", timeout=0.05)
    consumer = consume(processes, 2, "--max-iters", "2").says("waiting for a producer")
    with sb.publish(flights, meta="x.meta") as shared:
        assert shared.wait().shape == flights.shape
    consumer.finish(0)


def test_a_producer_that_never_starts(processes):
    consumer = consume(processes, 2, "--timeout", "0.2").finish(1)
    assert consumer.stderr.count("x.meta within 0.2 s: it does not exist yet") == 1


def test_a_stopped_consumer_is_waited_for_and_ctrl_c_still_works(processes):
    producer = processes.start(*SHMBRIDGE, "publish", FLIGHTS, "--meta", "x.meta").says("holding")
    consumer = consume(processes, 1, *FOREVER).says("iteration 1:").signal(signal.SIGSTOP)
    assert sweep() == {} and producer.status is None
    producer.signal(signal.SIGINT).finish(0)
    assert "the producer closed" in consumer.signal(signal.SIGCONT).finish(1).stderr


def test_two_consumers_race_for_one_round(processes):
    rivals = [consume(processes, 2, "--rank", "3", "--timeout", "100").says("waiting for a producer") for _ in range(2)]
    with sb.publish(two_box_tensor(), meta="x.meta", max_iters=3) as shared:
        shared.wait()
        for rival in rivals:
            rival.says("rank 3 by" if "iteration" in rival.stderr else "waiting for READY")
    assert sorted(rival.finish().status for rival in rivals) == [0, 1]


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


@pytest.mark.parametrize(
    ("procs", "victim", "number"),
    [
        (2, "run", signal.SIGINT),
        (2, "run", signal.SIGTERM),
        (2, "run", signal.SIGKILL),
        (1, "run", signal.SIGKILL),
        (2, "launcher", signal.SIGKILL),
        (2, "proc", signal.SIGKILL),
        (2, "proc", signal.SIGTERM),
        (2, "stopped proc", signal.SIGINT),
    ],
)
def test_run_leaves_nothing_whoever_is_signalled(processes, procs, victim, number):
    run = processes.start(*SHMBRIDGE, "run", FLIGHTS, "-n", procs, *FOREVER).says("iteration 1:")
    targets = {"launcher": [parent_of(run.procs()[0])], "proc": run.procs()[-1:]}
    if victim == "stopped proc":
        os.kill(run.procs()[-1], signal.SIGSTOP)
    for pid in targets.get(victim, [run.pid]):
        os.kill(pid, number)
    run.finish(-9 if (victim, number) == ("run", signal.SIGKILL) else 1)
    assert "Traceback" not in run.stderr and not run.stdout
    assert run.status == -9 or run.stderr.splitlines()[-1].startswith("shmbridge: ")


def test_a_launcher_from_another_mpi(processes):
    env = (
        {"OMPI_COMM_WORLD_SIZE": "2", "PMI_SIZE": "2"}
        if "SHMBRIDGE_MPIEXEC" in os.environ
        else {"OMPI_COMM_WORLD_SIZE": "2"}
    )
    assert "each is alone in its MPI world" in processes.run(*SHMBRIDGE, "consume", "x.meta", status=2, env=env).stderr


def test_a_launcher_that_starts_nothing(processes):
    run = processes.run(
        *SHMBRIDGE, "run", FLIGHTS, "-n", "2", status=1, env={"SHMBRIDGE_MPIEXEC": "sh -c 'echo no slots'"}
    )
    assert run.stderr.endswith("the consumers ended before they replied (no slots)\n")


@pytest.mark.parametrize("starts", ['"$@"', '"$@" & "$@"; wait'], ids=["one proc", "two worlds"])
@pytest.mark.parametrize("name", ["x.tns", "x.npy"])
def test_a_launcher_that_starts_fewer_procs(processes, starts, name):
    sb.write(sb.as_tensor(naive.dense(two_box_tensor())), name)
    launcher = {"SHMBRIDGE_MPIEXEC": f"sh -c 'shift 2; {starts}' sh"}
    run = processes.run(*SHMBRIDGE, "run", name, "-n", "2", "-o", "m.npz", status=2, env=launcher)
    assert "2 procs were asked for, but the launcher made an MPI world of 1" in run.stderr
    assert os.listdir() == [name]


def test_concurrent_runs(processes):
    runs = [processes.start(*SHMBRIDGE, "run", FLIGHTS, "-n", "2", "--max-iters", "3") for _ in range(3)]
    assert len({run.finish(0).stdout.splitlines()[3] for run in runs}) == 1


def test_shared_memory_too_small_at_each_allocation(processes):
    prefix = in_own_mounts("mount -t tmpfs -o size=1m shmbridge-test /dev/shm")
    *refusals, last = processes.run(*prefix, *program("shrinking_shm")).stdout.splitlines()
    assert last == "done" and len({line.split(" bytes are needed")[0] for line in refusals}) >= 5
    assert all("are free; run `shmbridge clean`" in line for line in refusals)
    run = processes.run(*prefix, *SHMBRIDGE, "run", FLIGHTS, status=1)
    assert "1,594,904 bytes are needed" in run.stderr and "--shm-size" in run.stderr
    Path("tiny.tns").write_text("1 1 1 1\n")
    for command in [*SHMBRIDGE, "run", "tiny.tns", "-n", "2"], [*mpiexec(2), *SHMBRIDGE, "consume", "x.meta"]:
        run = processes.run(*prefix, *command, status=None)  # MPI's own segments
        assert run.status and "10,485,760 bytes are needed" in run.stderr and "Bus" not in run.stdout + run.stderr


@pytest.mark.skipif("SHMBRIDGE_MPIEXEC" in os.environ, reason="only the mpich extra promises this")
def test_run_opens_no_network_port(processes):
    run = processes.start(*SHMBRIDGE, "run", FLIGHTS, "-n", "2", *FOREVER).says("iteration 1:")
    held = {os.path.realpath(fd).rpartition("/")[2] for pid in run.family() for fd in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [table for kind in ("tcp", "tcp6", "udp", "udp6") if (table := Path("/proc/net", kind)).exists()]
    network = {f"socket:[{line.split()[9]}]" for table in tables for line in table.read_text().splitlines()[1:]}
    assert len(run.procs()) == 2 and any(name.startswith("socket:") for name in held) and not held & network
    run.signal(signal.SIGINT).finish(1)


def test_ctrl_c_ends_a_wait_for_a_proc_that_never_attaches(processes):
    script = """
import os, signal, threading, time, shmbridge as sb
from mpi4py.MPI import COMM_WORLD as comm
time.sleep(1000 * comm.rank)
threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
sb.attach("none")
"""
    private = in_own_mounts("mount -t tmpfs tmpfs /dev/shm")  # MPICH leaves its own file after so early an end
    run = processes.start(*private, *mpiexec(2), sys.executable, "-c", script).finish()
    assert run.status and "proc 0 ends the job" in run.stderr
