"""Run whole jobs, and SIGKILL one of each job's processes at a random moment. Count hangs, wrong models and leaks.

python -m benchmarks soak [--runs 500] [--streams 200]      (run nothing else of shmbridge's meanwhile)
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
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np

import shmbridge as sb
from benchmarks import soak_pusher

FLIGHTS = str(Path(__file__).resolve().parents[1] / "examples" / "data" / "flights-3d.tns.gz")
SHMBRIDGE = [sys.executable, "-m", "shmbridge"]
FIT = ["--method", "als", "--max-iters", "400", "--tol", "0", "-o", "model.npz"]
PAIR = {
    "producer": [*SHMBRIDGE, "publish", FLIGHTS, "--meta", "{meta}", "--parts", "2", "--once", *FIT],
    "consumer": ["mpiexec", "-n", "2", *SHMBRIDGE, "consume", "{meta}"],
}
JOBS = {"run": [*SHMBRIDGE, "run", FLIGHTS, "-n", "2", *FIT], "launch": [*SHMBRIDGE, "launch", "job.yaml"]}
PUSHER = ["mpiexec", "-n", "2", sys.executable, str(Path(__file__).with_name("soak_pusher.py"))]
SERVER = ["mpiexec", "-n", "2", *SHMBRIDGE, "consume", "x.meta", "-o", "model.npz", "--timeout", "5"]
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
    return tallied(before, victim, delay, outcome, hung, wrong)


def disturbed_stream(delay: float, chance: random.Random) -> Counter[str]:
    """A consumer that has gone is replaced, and the model must be that of every step that a push returned from."""
    before = set(os.listdir("/dev/shm"))
    with tempfile.TemporaryDirectory() as folder:
        producer, consumer = Job(PUSHER, folder), Job(SERVER, folder)
        time.sleep(delay)
        victim = chance.choice(alive) if (alive := producer.processes() + consumer.processes()) else None
        is_consumers, victim = victim in consumer.processes(), victim and kill(victim)
        hung = not consumer.ends()
        if is_consumers and producer.process.poll() is None:
            hung |= not Job([*SERVER, *["--init", "model.npz"] * consumer.model.exists()], folder).ends()
        hung |= not producer.ends()
        pushed = len(log.read_text()) if (log := Path(folder, "pushed")).exists() else 0
        path = Path(folder, "got.npz") if is_consumers else consumer.model
        if path.exists():
            model = sb.load_model(path)
            count, outcome = model.shape[0], "streams that went on" if is_consumers else "checkpoints"
            reference = sb.decompose(soak_pusher.STEPS[:count], soak_pusher.RANK, stream=0)
            wrong = count not in (pushed, pushed + 1) or not np.allclose(model[...], reference[...], atol=1e-5)
        else:  # steps count from when a consumer holds them
            outcome, wrong = "no model", is_consumers or Path(folder, "attached").exists()
    return tallied(before, victim, delay, outcome, hung, wrong)


def tallied(before: set[str], victim: str | None, delay: float, outcome: str, hung: bool, wrong: bool) -> Counter[str]:
    subprocess.run([*SHMBRIDGE, "clean"], stdout=subprocess.DEVNULL, check=True)
    left = set(os.listdir("/dev/shm")) - before
    ours = {name for name in left if name.startswith("shmbridge-")}
    if hung or wrong or left:
        print(f"killed {victim!r} at {delay:.2f} s: {outcome}, {hung=} {wrong=} {left=}", file=sys.stderr)
    counts = {"runs": victim is not None, outcome: victim is not None, "hangs": hung}
    return Counter(counts | {"wrong models": wrong, "segments left": len(ours), "MPI files left": len(left - ours)})


def repeated(runs: int, disturb: Callable[[], Counter[str]]) -> bool:
    """Whether all went well."""
    totals = Counter()
    while totals["runs"] < runs:
        totals.update(disturb())
    print(", ".join(f"{name}: {int(count)}" for name, count in totals.items()), flush=True)
    return not (totals["hangs"] or totals["wrong models"] or totals["segments left"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=500, help="a job that ends before its kill does not count")
    parser.add_argument("--streams", type=int, default=200, help="likewise")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    undisturbed(JOBS["run"])  # fills the kernel cache
    baselines = [(command, *undisturbed(command)) for command in JOBS.values()]
    chance, began = random.Random(args.seed), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        all(job.ends() for job in [Job(PUSHER, folder), Job(SERVER, folder)])
    streaming = time.monotonic() - began

    def job() -> Counter[str]:
        command, duration, reference = chance.choice(baselines)
        return disturbed(command, chance.uniform(0, duration), reference, chance)

    results = (
        repeated(args.runs, job),
        repeated(args.streams, lambda: disturbed_stream(chance.uniform(0, streaming), chance)),
    )
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
