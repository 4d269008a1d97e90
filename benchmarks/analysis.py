"""How often a sweep finds the rank, what diagnostics cost, and how fast files load.

python benchmarks/analysis.py DATA_FOLDER
"""

import argparse
import tempfile
import timeit
from pathlib import Path

import numpy as np

import shmbridge as sb


def sweeps() -> None:
    shape, found = (40, 30, 20), {"exact": 0, "noisy": 0, "rank 3 plus 2,000": 0, "counts": 0, "a fifth listed": 0}
    for seed in range(10):
        random = np.random.default_rng(seed)
        signed = np.einsum("ir,jr,kr->ijk", *(random.normal(size=(n, 4)) for n in shape))
        rates = 3 * np.einsum("ir,jr,kr->ijk", *(random.gamma(0.5, size=(n, 4)) for n in shape))
        noisy, listed = signed + random.normal(size=shape) * signed.std() / 5, random.random(shape) < 0.2
        cases = [
            (signed, {}),
            (noisy, {}),
            (2000 + np.einsum("ir,jr,kr->ijk", *(random.normal(size=(n, 3)) for n in shape)), {}),
            (random.poisson(rates), {"loss": "poisson"}),
            (sb.SparseTensor(np.nonzero(listed), noisy[listed], shape), {"missing": "unlisted"}),
        ]
        for name, (x, fit) in zip(found, cases, strict=True):
            found[name] += sb.decompose(x, [2, 3, 4, 5, 8], **fit).rank == 4
    print("sweeps that found rank 4, of 10:", found)


def chemicals(x: np.ndarray) -> None:
    sweeps = [sb.decompose(x, range(1, 7), seed=seed).report["sweep"] for seed in range(5)]
    print("aminoacid's reliable and best ranks:", [(sweep["reliable"], sweep["best"]) for sweep in sweeps])


def diagnostics(name: str, x: object) -> None:
    def fit(wanted: bool) -> sb.Fitted:
        return sb.decompose(x, method="als", max_iters=10, tol=0, diagnostics=wanted)

    iteration = np.median(np.diff([entry["seconds"] for entry in fit(True).history]))
    more = np.median(
        [timeit.timeit(lambda: fit(True), number=1) - timeit.timeit(lambda: fit(False), number=1) for _ in range(5)]
    )
    print(f"{name}: diagnostics take {1e3 * more:.0f} ms, or {more / iteration:.0f} iterations of ALS")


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
    parser.add_argument(
        "data", type=Path, help="a folder with gcide-trigrams.tns.gz, indian-pines.npy and aminoacid.npy"
    )
    data = parser.parse_args().data
    loading(gcide := sb.read(data / "gcide-trigrams.tns.gz"))
    diagnostics("gcide-trigrams", gcide)
    diagnostics("indian-pines", np.load(data / "indian-pines.npy").astype(float))
    sweeps()
    chemicals(np.load(data / "aminoacid.npy"))


if __name__ == "__main__":
    main()
