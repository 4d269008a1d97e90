"""A simulation that asks for a decomposition at every time step, with no copy of its data.

Three chemical plumes drift across a grid. The cells that they reach are stored, and the concentrations are
written straight into shared memory. Run it with ``shmbridge launch examples/time-stepping.yaml``.
"""

import sys

import numpy as np

import shmbridge as sb

SHAPE = (200, 200, 12)  # x, y, species
STEPS = 6


def concentration(coords: np.ndarray, time: float) -> np.ndarray:
    x, y, species = coords
    plumes = ((50 + 4 * time, 60, 2), (140, 150 - 3 * time, 6), (60, 150 + 2 * time, 9))
    return sum(np.exp(-((x - a) ** 2 + (y - b) ** 2) / 200 - (species - c) ** 2 / 4) for a, b, c in plumes)


def main(meta: str) -> None:
    cells = np.indices(SHAPE).reshape(3, -1)
    cells = cells[:, np.max([concentration(cells, time) for time in range(STEPS)], axis=0) > 1e-4]
    whole = [(0, length) for length in SHAPE]
    with sb.allocate(SHAPE, [whole], [cells.shape[1]], meta=meta) as shared:
        (part,) = shared.parts
        part.coords[:] = cells
        for time in range(STEPS):
            part.values[:] = concentration(cells, time)
            shared.ask(rank=3)
            model = shared.wait()
            peaks = sorted(zip(*(np.abs(factor).argmax(axis=0).tolist() for factor in model.factors), strict=True))
            print(f"step {time}: fit {model.fit:.4f} in {len(model.history)} iterations, plumes at {peaks}")


if __name__ == "__main__":
    main(sys.argv[1])
