"""PyArrow's modules are imported on first use, since consumers never need them."""

from shmbridge.on_demand import OnDemand

pa = OnDemand("pyarrow")
pc = OnDemand("pyarrow.compute")
arrow_csv = OnDemand("pyarrow.csv")
parquet = OnDemand("pyarrow.parquet")
