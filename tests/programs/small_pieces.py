"""As fit_each, with dense blocks that are regrouped in many pieces."""

import importlib

from shmbridge.parallel import regrouping

regrouping.PIECE_CELLS = 1000
importlib.import_module("fit_each")
