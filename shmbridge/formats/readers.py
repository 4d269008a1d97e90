"""The table of readers."""

from shmbridge.formats.arrays import archive, npy, splatt
from shmbridge.formats.reader import FileReader, InputFile
from shmbridge.formats.tables import files
from shmbridge.formats.text import frostt, number_lists

# The first that recognises a file reads it. Text comes last: it has no sure mark, and entries take whatever is left.
READERS = [files.TABLE, archive.NPZ, npy.NPY, splatt.SPLATT, number_lists.DENSE, number_lists.KTENSOR, frostt.ENTRIES]


def reader_for(file: InputFile) -> FileReader:
    return next(reader for reader in READERS if reader.recognises(file))
