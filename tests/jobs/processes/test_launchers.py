"""Which procs each launcher makes a team of, and MPI's start in a small /dev/shm."""

import mmap
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from helpers import BIN, FLIGHTS, SHMBRIDGE, in_own_mounts, two_box_tensor, wait_until

import shmbridge as sb
from shmbridge.parallel import mpi_segments
from shmbridge.parallel.launchers import ALONE, Launch, launch, without_launcher_variables

needs_mpich = pytest.mark.skipif("SHMBRIDGE_MPIEXEC" in os.environ, reason="it needs the mpich extra")
BY_PORT = BIN / "mpiexec", "-pmi-port", "-n", 2

SLURM_STEP = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}
SLURM_PMIX = {"PMIX_RANK": "0", "PMIX_NAMESPACE": "slurm.pmix.7.0"}
PRTERUN = {"PMIX_RANK": "2", "PMIX_NAMESPACE": "prterun-head-210@1", "PRTE_LAUNCHED": "1"}
PALS = {"PALS_RANKID": "5", "PALS_LOCAL_SIZE": "4", "PALS_APID": "a1"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ALONE),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, ALONE),  # a batch script
        (SLURM_STEP | SLURM_PMIX, ALONE),
        (SLURM_STEP | SLURM_PMIX | {"SLURM_STEP_NUM_TASKS": "4"}, Launch(0, 4, 1)),
        (SLURM_STEP | SLURM_PMIX | {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"}, ALONE),
        ({"PMI_RANK": "0", "PMI_SIZE": "1"}, ALONE),
        ({"PMI_RANK": "1", "PMI_SIZE": "3", "PMI_FD": "9"}, Launch(1, 3, 3)),
        (SLURM_STEP | {"PMI_ID": "1", "PMI_PORT": "n1:1", "MPI_LOCALNRANKS": "2"}, Launch(1, None, 2)),
        (SLURM_STEP | PRTERUN, Launch(2, None, 1)),
        (PALS, Launch(5, None, 4)),
        (PALS | {"PMIX_RANK": "5"}, Launch(5, None, 4)),
    ],
)
def test_the_launchers_variables(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert launch() == expected
    monkeypatch.setattr(os, "environ", without_launcher_variables(variables))
    assert launch() == ALONE


@needs_mpich
def test_procs_that_are_not_told_their_number_form_one_team(processes):
    in_a_shell = "sh", "-c", '"$@"; exit $?', "sh"
    with sb.publish(two_box_tensor(), 2, "x.meta", rank=2, max_iters=2) as shared:
        run = processes.run(*BY_PORT, *in_a_shell, *SHMBRIDGE, "consume", "x.meta", "--json")
        assert shared.wait().report["procs"] == 2
    assert len(run.stdout.splitlines()) == 1


def test_prterun_forms_one_team(processes):
    if not (prterun := shutil.which("prterun")):
        pytest.skip("needs Open MPI 5 on PATH")
    library = {"MPI4PY_LIBMPI": str(Path(prterun).parents[1] / "lib/libmpi.so.40")}
    options = "--allow-run-as-root", "--map-by", ":oversubscribe", "-n", 2
    with sb.publish(two_box_tensor(), 2, "x.meta", rank=2, max_iters=2) as shared:
        processes.run(prterun, *options, *SHMBRIDGE, "consume", "x.meta", env=library)
        assert shared.wait().report["procs"] == 2


@needs_mpich
def test_a_child_of_a_proc_does_not_take_its_place(processes):
    child = "from shmbridge.parallel.world import world_comm; print(world_comm(), end=',')"
    parent = f"from mpi4py import MPI; import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert processes.run(*BY_PORT, sys.executable, "-c", parent).stdout.count("None") == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [(["consume", "x.meta"], "each is alone in its MPI world"), (["run", FLIGHTS], "run launches its own procs")],
)
def test_a_later_proc_tells_of_a_launch_that_proc_0_cannot_see(processes, words, message):
    launcher = "sh", "-c", 'PALS_RANKID=1 "$@"; exit $?', "sh"
    assert processes.run(*launcher, *SHMBRIDGE, *words, status=2).stderr.count(message) == 1


@needs_mpich
@pytest.mark.parametrize(("size", "procs"), [("18m", 2), ("20m", 2), ("24m", 4)])
def test_mpi_starts_where_ucx_would_run_short_of_room(processes, size, procs):
    small = in_own_mounts(f"mount -t tmpfs -o size={size} shmbridge-test /dev/shm")
    then_list = "sh", "-c", '"$@" >/dev/null && ls /dev/shm', "sh"
    run = processes.run(*small, *then_list, *SHMBRIDGE, "run", FLIGHTS, "-n", procs, "--rank", 2, "--max-iters", 1)
    assert run.stdout == ""


@needs_mpich
def test_run_removes_what_a_death_in_mpis_start_leaves(processes):
    Path("launcher").write_text(f'shift 2; exec {BIN}/mpiexec -n 1 "$@" : -n 1 sleep 1000')
    before = mpi_segments.names()
    run = processes.start(*SHMBRIDGE, "run", FLIGHTS, "-n", 2, env={"SHMBRIDGE_MPIEXEC": "sh launcher"})
    wait_until(lambda: any("mpich" in name for name in mpi_segments.names() - before), "MPI to begin")
    os.kill(run.procs()[0], signal.SIGKILL)
    assert "before they replied" in run.finish(1).stderr
    assert mpi_segments.names() == before


@needs_mpich
def test_the_forkers_status_is_never_given_as_the_reason(processes):
    launcher = {"SHMBRIDGE_MPIEXEC": f"""sh -c '{BIN}/mpiexec.gforker -n 1 sh -c "kill -9 \\$\\$"'"""}
    run = processes.run(*SHMBRIDGE, "run", FLIGHTS, "-n", 2, env=launcher, status=1)
    reason = run.stderr.partition("the consumers ended before they replied")[1:]
    assert reason[0]
    assert reason[1] in (" (proc 0 was ended by a signal: Killed.)\n", "\n")  # the forker does not always tell


def test_a_segment_that_another_job_has_mapped_stays():
    path = Path(f"/dev/shm/mpich_shm_{os.urandom(4).hex()}_0")
    path.write_bytes(b"x")
    with path.open("r+b") as file:
        mapping = mmap.mmap(file.fileno(), 1)
    with mapping:
        mpi_segments.remove_abandoned([path.name])
        assert path.exists()
    mpi_segments.remove_abandoned([path.name])
    assert not path.exists()
