"""Time every feature through each interface, beside the fastest peer or a floor, and sort by the gap.

python -m benchmarks waits DATA_FOLDER [TEXT ...]
"""

import argparse
from pathlib import Path

from benchmarks.waits import run

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("data", type=Path, help="the folder with the tensors")
parser.add_argument("only", nargs="*", help="take only the cases whose names have one of these texts")
arguments = parser.parse_args()
run(arguments.data, arguments.only)
