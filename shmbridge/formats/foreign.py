"""Recognise files that we cannot read, so that the error can say what they are and what to do about them."""

import os
from typing import NoReturn

from shmbridge.errors import InputError
from shmbridge.formats.opening import COMPRESSIONS, split_name
from shmbridge.formats.reader import OPTIONS, ZIP, FileReader, InputFile

_R_DATA = "R's own data; write it as CSV or Parquet"
# Each kind is worded to follow "this is". It is keyed by the bytes with which such a file may begin.
_KINDS_BY_SIGNATURE = {
    (b"7z\xbc\xaf", b"Rar!"): "a 7z or RAR archive; unpack it",
    (b"%PDF",): "a PDF document",
    (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"II*\0", b"MM\0*"): "an image; load it in Python, and pass the array",
    (b"SQLite format",): "an SQLite database; export a table as CSV or Parquet",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): "a Python pickle, which could run code; save it as .npy",
    (b"\x0e\x03\x13\x01",): "an HDF4 file; convert it to NetCDF or HDF5",
    (b"GRIB",): "a GRIB file; convert it to NetCDF",
    (b"SIMPLE  =",): "a FITS file; load it with astropy, and pass the array",
    (b"ORC\n", b"ORC\x11", b"Obj\x01"): "an ORC or Avro table; convert it to Parquet",
    (b"<stata_dta>", b"$FL2", b"$FL3"): "a Stata or SPSS table; export it as CSV",
    (b"RDX", b"X\n\0"): _R_DATA,
    (b"SR\0\4", b"SR\0\6"): "an IDL save file; load it with scipy.io.readsav, and pass the array",
    (b"RIFF", b"RIFX", b"RF64"): "sound, video or an image; load it in Python, and pass the array",
    (b"\x7fELF",): "a program",
}
# These kinds have no signature of their own in their first bytes.
_KINDS_BY_SUFFIX = {
    (".rds", ".rdata", ".rda"): _R_DATA,
    (".tar", ".tgz"): "a tar archive; unpack it",
    (".sas7bdat",): "a SAS table; export it as CSV",
    (".pt", ".pth"): "a PyTorch file; save its tensor as .npy",
    (".docx", ".pptx", ".odt"): "a document",
    (".json", ".jsonl", ".ndjson", ".xml", ".html"): "JSON or markup; load it as a table, and use sb.from_table",
}
# We read these formats, but not through a compressor.
_BINARY_SUFFIXES = ".npy", ".npz", ".nc", ".h5", ".hdf5", ".mat", ".xlsx", ".feather", ".zarr"
# A file is decompressed only if its name has the suffix that goes with its signature.
_SUFFIX_BY_SIGNATURE = {b"\x1f\x8b": ".gz", b"BZh": ".bz2", b"(\xb5/\xfd": ".zst", b"\xfd7zXZ": ".xz", ZIP: ".zip"}
_UTF16_MARKS = b"\xff\xfe", b"\xfe\xff"  # the byte order marks


def _foreign_kind(file: InputFile) -> str | None:
    """Say what the file is and what to do about it, if it is of a kind that we know and cannot read."""
    name = split_name(file.path)
    if os.path.isdir(file.path):
        return "a folder that holds neither Zarr nor Parquet files"
    for signatures, kind in _KINDS_BY_SIGNATURE.items():
        if file.start.startswith(signatures):
            return kind
    for suffixes, kind in _KINDS_BY_SUFFIX.items():
        if name.suffix in suffixes:
            return kind
    if name.compression and name.suffix in _BINARY_SUFFIXES:
        return f"a compressed {name.suffix} file; only text may be compressed, so unpack it"
    if not file.source.encoding and file.start.startswith(_UTF16_MARKS):
        return "UTF-16 text; say so with `encoding='utf-16'`"
    for signature, suffix in _SUFFIX_BY_SIGNATURE.items():
        if file.start.startswith(signature) and COMPRESSIONS[suffix] != name.compression:
            return f"compressed; unpack it, or if it holds text, end its name in {suffix}"
    return None


def _is_foreign(file: InputFile) -> bool:
    return _foreign_kind(file) is not None


def _refuse_foreign(file: InputFile) -> NoReturn:
    raise InputError(f"this is {_foreign_kind(file)}")


def _is_binary(file: InputFile) -> bool:
    """Tell whether a file that should be plain UTF-8 text has a NUL among its first bytes, which no such text has."""
    is_compressed = split_name(file.path).compression is not None
    return b"\0" in file.start and not is_compressed and not file.source.encoding


def _refuse_binary(file: InputFile) -> NoReturn:
    raise InputError(
        "this is not UTF-8 text, nor a binary format that we know; load raw numbers or Fortran records in Python "
        "and pass the array, or name the `encoding` of text, such as `encoding='utf-16-le'`"
    )


# These readers only refuse: the first a file whose kind we can name, and the second any other that is not text.
FOREIGN = FileReader(_is_foreign, _refuse_foreign, reads_once=True)
BINARY = FileReader(_is_binary, _refuse_binary, takes=OPTIONS, reads_once=True)
