"""List the readers of all file formats, and choose among them."""

from shmbridge.formats import foreign
from shmbridge.formats.arrays import archive, hdf5, matlab, netcdf, npy, splatt, zarr_store
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.formats.tables.files import columnar, delimited, workbooks
from shmbridge.formats.text import frostt, matrix_market, number_lists

# A file is read by the first reader that recognises it.
READERS = [
    archive.NPZ,
    npy.NPY,
    splatt.SPLATT,
    netcdf.CLASSIC,
    zarr_store.ZARR,
    matlab.MATLAB,
    columnar.PARQUET,
    columnar.FEATHER,
    columnar.FOLDER,
    workbooks.WORKBOOK,
    foreign.FOREIGN,
    hdf5.HDF5,  # after FOREIGN, since an HDF5 file inside a tar archive looks like one with a user block
    foreign.BINARY,
    # Text comes last, since it has no sure signature.
    delimited.TABLE,
    matrix_market.PACKED,
    number_lists.DENSE,
    number_lists.KTENSOR,
    frostt.ENTRIES,  # takes whatever is left
]


def reader_for(file: InputFile) -> FileReader:
    """Return the first reader that recognises `file`."""
    return next(reader for reader in READERS if reader.recognises(file))
