"""The table of readers."""

from shmbridge.formats import foreign
from shmbridge.formats.arrays import archive, matlab, npy, splatt, variables
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.formats.tables import columnar, delimited, workbooks
from shmbridge.formats.text import frostt, matrix_market, number_lists

# The first that recognises a file reads it. Text comes last: it has no sure mark, and entries take whatever is left.
READERS = [
    *(archive.NPZ, npy.NPY, splatt.SPLATT, variables.NETCDF, variables.HDF5, variables.ZARR, matlab.MATLAB),
    *(columnar.PARQUET, columnar.FEATHER, columnar.FOLDER, workbooks.WORKBOOK, foreign.FOREIGN),
    *(delimited.TABLE, matrix_market.PACKED, number_lists.DENSE, number_lists.KTENSOR, frostt.ENTRIES),
]


def reader_for(file: InputFile) -> FileReader:
    return next(reader for reader in READERS if reader.recognises(file))
