"""The methods of models that need more than a model can import."""

from shmbridge.formats.models.labelled import to_pandas, to_xarray
from shmbridge.formats.tables.mode_columns import cells_asked
from shmbridge.jobs.explain import plot
from shmbridge.jobs.summary import as_html
from shmbridge.jobs.transform import transform
from shmbridge.tensor import Fitted

Fitted.verbs.update(
    cells=cells_asked, transform=transform, plot=plot, html=as_html, to_pandas=to_pandas, to_xarray=to_xarray
)
