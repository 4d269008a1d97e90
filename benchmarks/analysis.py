"""How well holes in real data are predicted, how often a sweep finds a planted rank, and how fast files load.

python benchmarks/analysis.py DATA_FOLDER
"""

import argparse
import tempfile
import timeit
from pathlib import Path

import numpy as np

import shmbridge as sb

HOLES = [
    {"carrier": "UA", "date": ("2013-07", "2013-09")},
    {"carrier": "B6", "date": ("2013-01", "2013-04")},
    {"dest": "ATL", "date": ("2013-04", "2013-12")},
]
FITS = {"poisson": {"loss": "poisson"}, "least squares": {}, "gcp": {"loss": "poisson", "method": "gcp"}}


def holes(x: sb.SparseTensor) -> None:
    for hole in HOLES:
        box = x.labels.box(hole)
        inside = np.all([(start <= i) & (i < stop) for i, (start, stop) in zip(x.coords, box, strict=True)], axis=0)
        print(hole, f"{x.values[inside].sum():,.0f} flights")
        for name, fit in FITS.items() if hole is HOLES[0] else list(FITS.items())[:2]:
            for rank in 4, 16:
                totals = [sb.decompose(x, rank, missing=box, seed=seed, **fit).total(box) for seed in range(5)]
                print(f"  {name}, rank {rank}: {min(totals):,.0f} to {max(totals):,.0f}", flush=True)


def sweeps() -> None:
    shape, found = (40, 30, 20), {"exact": 0, "noisy": 0, "counts": 0, "a fifth listed": 0}
    for seed in range(10):
        random = np.random.default_rng(seed)
        signed = np.einsum("ir,jr,kr->ijk", *(random.normal(size=(n, 4)) for n in shape))
        rates = 3 * np.einsum("ir,jr,kr->ijk", *(random.gamma(0.5, size=(n, 4)) for n in shape))
        noisy, listed = signed + random.normal(size=shape) * signed.std() / 5, random.random(shape) < 0.2
        cases = [
            (signed, {}),
            (noisy, {}),
            (random.poisson(rates), {"loss": "poisson"}),
            (sb.SparseTensor(np.nonzero(listed), noisy[listed], shape), {"missing": "unlisted"}),
        ]
        for name, (x, fit) in zip(found, cases, strict=True):
            found[name] += sb.decompose(x, [2, 3, 4, 5, 8], **fit).rank == 4
    print("sweeps that found rank 4, of 10:", found)


def loading(x: sb.SparseTensor) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for path in Path(folder, "x.tns"), Path(folder, "x.npz"):
            sb.write(x, path)
            calls = (lambda path=path: sb.read(path)), path.read_bytes
            read, raw = (np.median(timeit.repeat(call, number=1, repeat=7)) for call in calls)
            print(
                f"{path.suffix}, {path.stat().st_size / 1e6:.0f} MB: {1e3 * read:.0f} ms; its bytes {1e3 * raw:.0f} ms"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder with flights.csv.gz and gcide-trigrams.tns.gz")
    data = parser.parse_args().data
    loading(sb.read(data / "gcide-trigrams.tns.gz"))
    holes(sb.read(data / "flights.csv.gz", modes=["date", "carrier", "dest"]))
    sweeps()


if __name__ == "__main__":
    main()
