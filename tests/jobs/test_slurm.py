"""Jobs on a real Slurm cluster of four nodes, with the system's Open MPI."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import BIN, FLIGHTS, ROOT

import shmbridge as sb

CLUSTER = ROOT / "tests" / "slurm-cluster"
PRELUDE = f"""
set -eu
export PATH={shlex.quote(str(BIN))}:$PATH MPI4PY_LIBMPI=libmpi.so.40 SHMBRIDGE_MPIEXEC=mpiexec.openmpi
data={shlex.quote(str(FLIGHTS))}
submit() {{ sbatch --parsable --ntasks-per-node=1 --cpus-per-task=1 --open-mode=append fit.sh "$data" "$@"; }}
state() {{ squeue --states=all --noheader --jobs="$1" --format=%T; }}
outcome() {{ while [[ $(state "$1") == @(PENDING|RUNNING|COMPLETING) ]]; do sleep 0.2; done; state "$1"; }}
sees() {{ until [[ -e slurm-$1.out && $(grep -c "$2" "slurm-$1.out") -ge $3 ]]; do sleep 0.2; done; }}
"""
EPILOGUE = "\nsrun --nodes=4 find /dev/shm -name 'shmbridge*' >left"
FIVE = "--method als --max-iters 5 --tol 0 --no-diagnostics"


@pytest.fixture
def on_cluster(processes):
    if absent := [name for name in ("slurmctld", "munged", "mpiexec.openmpi", "ip") if not shutil.which(name)]:
        pytest.skip(f"needs {absent[0]}; Debian's packages are slurm-wlm, munge, openmpi-bin, libpmix-dev and iproute2")
    if not any(Path("/usr/lib").glob("*/pmix*/lib/libpmix.so")):
        pytest.skip("Slurm's PMIx needs libpmix-dev")
    if os.geteuid() or subprocess.run(["unshare", "--net", "--mount", "--pid", "--fork", "true"]).returncode:
        pytest.skip("the cluster needs root, and namespaces")

    def run(script):
        Path("fit.sh").write_text((ROOT / "docs/clusters.md").read_text().split("```bash\n")[1].split("```")[0])
        finished = processes.run(CLUSTER, "bash", "-c", PRELUDE + script + EPILOGUE)
        assert Path("left").read_text() == ""
        return finished

    return run


def test_the_manuals_job_fails_is_requeued_and_resumes(on_cluster, flights):
    run = on_cluster(f"""
        outcome $(submit --init nothere.npz)
        job=$(submit {FIVE} --max-iters 100000)
        sees $job "iteration 3:" 1
        scontrol requeue $job
        until [[ $(state $job) == PENDING ]]; do sleep 0.2; done
        cp unfinished.npz first.npz
        scontrol update job=$job StartTime=now
        sees $job "iteration 3:" 2
        scancel --signal=TERM $job
        outcome $job
        [[ ! -e model.npz ]]
        cp unfinished.npz second.npz
        outcome $(submit {FIVE})
    """)
    assert run.stdout.split() == ["FAILED", "FAILED", "COMPLETED"] and not Path("unfinished.npz").exists()
    first, second, model = map(sb.load_model, ["first.npz", "second.npz", "model.npz"])
    assert [each.report["start"] for each in (first, second, model)] == ["random", "given", "given"]
    alone = sb.decompose(flights, init=second, method="als", max_iters=5, tol=0)
    assert model.fit == pytest.approx(alone.fit, abs=1e-8) and model.report["procs"] == 4


def test_a_terminals_shell_is_alone_and_the_steps_that_it_starts_are_not(on_cluster):
    Path("size.py").write_text(
        "from shmbridge.parallel.world import world_comm\nprint('size', getattr(world_comm(), 'size', None))"
    )
    Path("typed.sh").write_text("python size.py >shell; srun --overlap --mpi=pmix -n 2 python size.py >step")
    on_cluster("script -qec 'srun --mpi=pmix -n 2 --pty sh -c \"[ ! -t 0 ] || sh typed.sh\"' /dev/null")
    assert Path("shell").read_text() == "size None\n"
    assert Path("step").read_text().split().count("2") == 2


def test_other_launches_in_an_allocation(on_cluster):
    np.save("x.npy", array := np.random.default_rng(0).random((8, 7, 6)))
    on_cluster(f"""
        salloc --nodes=2 --ntasks-per-node=1 srun -N1 -n1 shmbridge run x.npy -n 2 --rank 2 {FIVE} -o local.npz
        srun -w n1 shmbridge publish x.npy --meta x.meta --once --rank 2 {FIVE} &
        srun --mpi=pmix -w n1,n2,n3 shmbridge consume x.meta --json >uneven.json 2>uneven.log
        wait $!
        mpiexec.openmpi --bind-to core --oversubscribe -n 1 shmbridge consume x.meta -o pair.npz : \\
            -n 1 shmbridge publish x.npy --meta x.meta --once --rank 2 {FIVE} 2>pair.log
    """)
    fit = sb.decompose(array, 2, method="als", max_iters=5, tol=0).fit
    assert [sb.load_model(name).fit for name in ("local.npz", "pair.npz")] == pytest.approx([fit, fit])
    assert json.loads(Path("uneven.json").read_text())["balance"] == pytest.approx(1 / 3)
    assert "2 of 3 nodes have none" in Path("uneven.log").read_text()
    assert "--bind-to none" in Path("pair.log").read_text() or len(os.sched_getaffinity(0)) == 1
