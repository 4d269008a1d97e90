"""Print the seconds of one case's first call in this process. Its arguments are the data folder and the case's name."""

import logging
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.waits.catalogue import all_cases
from benchmarks.waits.timing import seconds_of


def main(data: str, name: str) -> None:
    logging.disable(logging.WARNING)
    with TemporaryDirectory() as folder:
        (case,) = (case for case in all_cases(Path(data), Path(folder)) if case.name == name)
        case.input.file("npz")  # Making the input is not the user's wait.
        print(seconds_of(case.ours, case.input))


if __name__ == "__main__":
    main(*sys.argv[1:])
