"""Run whole jobs, and SIGKILL one of each job's processes at a random moment. Count hangs, wrong models and leaks.

python benchmarks/soak.py [--runs 500]      (run nothing else of shmbridge's meanwhile)
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

import shmbridge as sb

FLIGHTS = str(Path(__file__).resolve().parents[1] / "examples" / "data" / "flights-3d.tns.gz")
SHMBRIDGE = [sys.executable, "-m", "shmbridge"]
FIT = ["--method", "als", "--max-iters", "400", "--tol", "0", "-o", "model.npz"]
PAIR = {
    "producer": [*SHMBRIDGE, "publish", FLIGHTS, "--meta", "{meta}", "--parts", "2", "--once", *FIT],
    "consumer": ["mpiexec", "-n", "2", *SHMBRIDGE, "consume", "{meta}"],
}
JOBS = {"run": [*SHMBRIDGE, "run", FLIGHTS, "-n", "2", *FIT], "launch": [*SHMBRIDGE, "launch", "job.yaml"]}
HANG_SECONDS = 60


class Job:
    """Its processes are known by a mark in their environment, so that orphans are found too."""

    def __init__(self, command: list[str], folder: str) -> None:
        self._mark = os.urandom(8).hex()
        self.model = Path(folder, "model.npz")
        Path(folder, "job.yaml").write_text(json.dumps(PAIR))
        env, quiet = os.environ | {"SOAK_MARK": self._mark}, subprocess.DEVNULL
        self.process = subprocess.Popen(command, cwd=folder, env=env, stdout=quiet, stderr=quiet)

    def processes(self) -> list[int]:
        found = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                if self._mark.encode() in Path("/proc", pid, "environ").read_bytes():
                    found.append(int(pid))
        return found

    def ends(self) -> bool:
        deadline = time.monotonic() + HANG_SECONDS
        while (self.process.poll() is None or self.processes()) and time.monotonic() < deadline:
            time.sleep(0.02)
        stuck = self.processes()
        for pid in stuck:
            kill(pid)
        self.process.wait()
        return not stuck


def kill(pid: int) -> str | None:
    """Returns its command line, or None if it had already ended."""
    with suppress(OSError):
        command = Path(f"/proc/{pid}/cmdline").read_text().replace("\0", " ")
        os.kill(pid, signal.SIGKILL)
        return command
    return None


def undisturbed(command: list[str]) -> tuple[float, sb.Model]:
    with tempfile.TemporaryDirectory() as folder:
        began, job = time.monotonic(), Job(command, folder)
        job.ends()
        return time.monotonic() - began, sb.load_model(job.model)


def judged(path: Path, reference: sb.Model) -> str:
    """A checkpoint must be what an undisturbed fit has after as many iterations."""
    with suppress(sb.InputError):
        model = sb.load_model(path)
        if is_checkpoint := model.stop_reason in ("checkpoint", "interrupted"):
            reference = sb.decompose(sb.read(FLIGHTS), procs=2, method="als", tol=0, max_iters=len(model.history))
        if all(np.array_equal(model.arrays().get(name), array) for name, array in reference.arrays().items()):
            return "checkpoints" if is_checkpoint else "models delivered"
    return "wrong models"


def disturbed(command: list[str], delay: float, reference: sb.Model, chance: random.Random) -> Counter[str]:
    before = set(os.listdir("/dev/shm"))
    with tempfile.TemporaryDirectory() as folder:
        job = Job(command, folder)
        time.sleep(delay)
        victim = kill(chance.choice(alive)) if (alive := job.processes()) else None
        hung = not job.ends()
        outcome = judged(job.model, reference) if job.model.exists() else "no model"
        wrong = outcome == "wrong models" or (job.process.returncode == 0 and outcome != "models delivered")
    subprocess.run([*SHMBRIDGE, "clean"], stdout=subprocess.DEVNULL, check=True)
    left = set(os.listdir("/dev/shm")) - before
    ours = {name for name in left if name.startswith("shmbridge-")}
    if hung or wrong or left:
        print(f"killed {victim!r} at {delay:.2f} s: {hung=} {wrong=} {left=}", file=sys.stderr)
    counts = {"runs": victim is not None, outcome: victim is not None, "hangs": hung}
    return Counter(counts | {"wrong models": wrong, "segments left": len(ours), "MPI files left": len(left - ours)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=500, help="a job that ends before its kill does not count")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    undisturbed(JOBS["run"])  # fills the kernel cache
    baselines = [(command, *undisturbed(command)) for command in JOBS.values()]
    chance, totals = random.Random(args.seed), Counter()
    while totals["runs"] < args.runs:
        command, duration, reference = chance.choice(baselines)
        totals.update(disturbed(command, chance.uniform(0, duration), reference, chance))
    print(", ".join(f"{name}: {int(count)}" for name, count in totals.items()))
    sys.exit(bool(totals["hangs"] or totals["wrong models"] or totals["segments left"]))


if __name__ == "__main__":
    main()
