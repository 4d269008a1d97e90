"""What it costs a consumer to notice that the producer wrote to its parts, beside an ALS iteration on the same cores.

python benchmarks/guard.py DATA_FOLDER
"""

import sys
import time
from pathlib import Path
from statistics import median

import shmbridge as sb

TENSORS = "gcide-trigrams", "retail-promotions", "retail-sales", "indian-pines"
REPEATS, ITERATIONS = 15, 6


def milliseconds(x: sb.Attachment) -> tuple[float, float]:
    """Of both checksums, and of an iteration after the first."""
    history = sb.decompose(x, 16, method="als", tol=0, max_iters=ITERATIONS).history
    began = time.perf_counter()
    with x.watching_parts():
        x.check_unchanged()
    check = time.perf_counter() - began
    return 1e3 * check, 1e3 * (history[-1]["seconds"] - history[0]["seconds"]) / (ITERATIONS - 1)


def main(folder: Path) -> None:
    print("| Tensor | Check, ms | Iteration, ms | Ratio |\n|---|---|---|---|")
    for name in TENSORS:
        path = next(path for path in folder.glob(f"{name}.*") if path.is_file())
        with sb.publish(sb.read(path)) as shared, sb.attach(shared.meta) as x:
            check, iteration = map(median, zip(*(milliseconds(x) for _ in range(REPEATS)), strict=True))
        print(f"| {name} | {check:.1f} | {iteration:.1f} | {check / iteration:.2f} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
