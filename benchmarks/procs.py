"""What procs cost on one node: memory that grows with the rank on eight of them, and two of them beside two threads.

python benchmarks/procs.py DATA_FOLDER [memory] [speed]
"""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import real
from scale import REAL, family, kibibytes

import shmbridge as sb

FITS = {
    "ALS": {"method": "als"},
    "APR": {"method": "apr"},
    "GCP": {"method": "gcp", "loss": "poisson", "epoch_iters": 100},
}


def served(held: ExitStack, x: sb.SparseTensor, parts: int, procs: int) -> tuple[sb.Publication, int]:
    """With the process id of its consumers' launcher."""
    meta = Path(held.enter_context(tempfile.TemporaryDirectory()), "x.meta")
    command = ["mpiexec", "-n", str(procs), sys.executable, "-m", "shmbridge", "consume", meta, "--serve"]
    launcher = held.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
    shared = held.enter_context(sb.Publication(meta))
    shared.load(x, parts)
    return shared, launcher.pid


def peak_of(shared: sb.Publication, launcher: int, **fit: object) -> int:
    """The consumers' private memory and all new shared memory, in KiB, as sampled while they fit."""
    before, peaks = kibibytes("/proc/meminfo", "Shmem"), [0]

    def sample() -> None:
        private = sum(kibibytes(f"/proc/{pid}/status", "RssAnon") for pid in family(launcher))
        peaks.append(private + kibibytes("/proc/meminfo", "Shmem") - before)

    shared.ask(**fit)
    shared.wait(give_up=sample)
    return max(peaks)


def memory(data: Path) -> None:
    x, growth = real.read(data, "gcide-trigrams"), {}
    for parts, procs in (1, 1), (8, 8), (1, 8):
        with ExitStack() as held:
            server = served(held, x, parts, procs)
            for name, fit in FITS.items():
                fit = fit | {"max_iters": 1 if name == "GCP" else 4, "threads": 1, "diagnostics": False}
                fit |= {"epoch_iters": 20} if name == "GCP" else {}
                _, high, low = (peak_of(*server, rank=rank, **fit) for rank in (48, 48, 16))  # the first one compiles
                ratio = (high - low) / growth.setdefault(name, high - low)
                print(
                    f"{name}, {procs} proc(s), {parts} part(s): {(high - low) / 1024:,.0f} MiB, {ratio:.2f}", flush=True
                )


def speed(data: Path, rounds: int = 5) -> None:
    for tensor in REAL:
        with ExitStack() as held:
            x = real.read(data, tensor)
            servers = {threads: served(held, x, 2 // threads, 2 // threads)[0] for threads in (1, 2)}
            for name, fit in FITS.items():
                seconds = np.zeros((rounds, 2))
                for row, (column, (threads, shared)) in ((r, s) for r in seconds for s in enumerate(servers.items())):
                    shared.ask(threads=threads, max_iters=3 if name == "GCP" else 12, tol=0, diagnostics=False, **fit)
                    row[column] = np.median(np.diff([entry["seconds"] for entry in shared.wait().history]))
                    time.sleep(0.05)
                procs, threads = 1e3 * np.median(seconds, axis=0)
                ratio = np.median(seconds[:, 0] / seconds[:, 1])
                print(f"{tensor}, {name}: {threads:.1f} ms on threads, {procs:.1f} on procs, {ratio:.2f}", flush=True)


if __name__ == "__main__":
    real.run_parts(__doc__, memory, speed)
