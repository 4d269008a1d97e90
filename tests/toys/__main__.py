"""The command, with the toys."""

import toys.descent
import toys.method
import toys.reader  # noqa: F401
from shmbridge.cli.main import main
from shmbridge.tensor import dense

dense.PIECE_CELLS = 20  # so that a small tensor is many pieces
main()
