"""The command line, with one more reader."""

import sys

from toy_reader import TOY

from shmbridge.cli.main import main
from shmbridge.formats.readers import READERS
from shmbridge.tensor import dense

READERS.insert(0, TOY)
dense.PIECE_CELLS = 20  # so that a small tensor is many pieces
sys.exit(main())
