"""Time what `shmbridge run` does besides solving: with a warm kernel cache, and with a cold one.

python benchmarks/startup.py [OTHER_CHECKOUT]
"""

import argparse
import compileall
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
RUN = ["-m", "shmbridge", "run", str(ROOT / "examples/data/flights-3d.tns.gz"), "-o", "model.npz", "--json"]
IMPORTS = ["-c", "import numba, pyarrow.csv"]
DEMO = [*RUN, "--rank", "16", "--method", "gcp", "--loss", "poisson", "-n", "2", "--max-iters", "1"]  # one epoch of it


def python(words: list[str], checkout: Path, cache: str) -> subprocess.Popen:
    env = os.environ | {"PYTHONPATH": str(checkout), "NUMBA_CACHE_DIR": cache}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-P", *words], cwd=cache, env=env, text=True, **pipes)


def besides_solving(words: list[str], checkout: Path, cache: str) -> float:
    began = time.perf_counter()
    with python(words, checkout, cache) as process:
        report, errors = process.communicate()
    if process.returncode:
        sys.exit(errors)
    return time.perf_counter() - began - (json.loads(report)["seconds"]["solve"] if report else 0)


def until_first_epoch(checkout: Path, cache: str) -> float:
    began = time.perf_counter()
    with python(DEMO, checkout, cache) as process:
        (seconds,) = [time.perf_counter() - began for line in process.stderr if line.startswith("epoch 1:")]
        process.wait()
    return seconds


def compiling(checkout: Path) -> float:
    """How much later the demo's first epoch ends on a cold cache than on a warm one."""
    with tempfile.TemporaryDirectory() as cache:
        return until_first_epoch(checkout, cache) - until_first_epoch(checkout, cache)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, nargs="?", help="a checkout to compare with, which takes turns with this")
    parser.add_argument("--warm-repeats", type=int, default=9)
    parser.add_argument("--cold-repeats", type=int, default=3)
    args = parser.parse_args()
    checkouts = {"this": ROOT} | ({"other": args.other.resolve()} if args.other else {})
    for checkout in checkouts.values():
        compileall.compile_dir(checkout / "shmbridge", quiet=2)

    if args.warm_repeats:
        commands = {"imports": (IMPORTS, ROOT)} | {name: (RUN, checkout) for name, checkout in checkouts.items()}
        with tempfile.TemporaryDirectory() as cache:
            turns = range(1 + args.warm_repeats)  # the first fills the cache
            runs = [{name: besides_solving(*command, cache) for name, command in commands.items()} for _ in turns][1:]
        show("Warm: all but solving", runs, "imports")
    if args.cold_repeats:
        runs = [{name: compiling(checkout) for name, checkout in checkouts.items()} for _ in range(args.cold_repeats)]
        show("Cold: the demo, compiling", runs, list(checkouts)[-1])


def show(title: str, runs: list[dict[str, float]], unit: str) -> None:
    print(f"| {title} | Seconds | Ratio to {unit} | Range |\n|---|---|---|---|")
    for name in runs[0]:
        seconds, ratios = median(run[name] for run in runs), [run[name] / run[unit] for run in runs]
        print(f"| {name} | {seconds:.2f} | {median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |")
    print(flush=True)


if __name__ == "__main__":
    main()
