"""Libraries that are imported on first use, since consumers never need them."""

import importlib
from typing import Any


class OnDemand:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._module), name)


pa, pc, arrow_csv, parquet = map(OnDemand, ["pyarrow", "pyarrow.compute", "pyarrow.csv", "pyarrow.parquet"])
