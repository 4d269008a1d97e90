"""The table of readers."""

from shmbridge.formats import foreign
from shmbridge.formats.arrays import archive, hdf5, matlab, netcdf, npy, splatt, zarr_store
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.formats.tables.files import columnar, delimited, workbooks
from shmbridge.formats.text import frostt, matrix_market, number_lists

# The first that recognises a file reads it. Text comes last: it has no sure mark, and entries take whatever is left.
READERS = [
    *(archive.NPZ, npy.NPY, splatt.SPLATT, netcdf.CLASSIC, zarr_store.ZARR, matlab.MATLAB),
    *(columnar.PARQUET, columnar.FEATHER, columnar.FOLDER, workbooks.WORKBOOK, foreign.FOREIGN),
    hdf5.HDF5,  # after those, since an HDF5 file inside a tar archive looks like one with a user block
    foreign.BINARY,
    *(delimited.TABLE, matrix_market.PACKED, number_lists.DENSE, number_lists.KTENSOR, frostt.ENTRIES),
]


def reader_for(file: InputFile) -> FileReader:
    return next(reader for reader in READERS if reader.recognises(file))
